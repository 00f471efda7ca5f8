// Prints the class of an image in binary PPM, a format that needs no library to read.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "model.h"

// The outputs are floats or quantized integers, as the last pointer of model_run says.
template <class Score>
Score score_type(int64_t (*)(void *, const uint8_t *, Score *, int64_t, int64_t));
using Score = decltype(score_type(model_run));

static int fail(const std::string &message) {
    std::cerr << "error: " << message << '\n';
    return 2;
}

// The next number of a PPM header, after any comments; 0 if there is none.
static int64_t header_number(std::istream &file) {
    while ((file >> std::ws).peek() == '#')
        file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    int64_t number = 0;
    file >> number;
    return number;
}

int main(int count, char **arguments) {
    if (count < 2) return fail("usage: classify IMAGE.ppm [LABELS.txt]");
    std::ifstream file(arguments[1], std::ios::binary);
    const bool is_ppm = file.get() == 'P' && file.get() == '6';
    const int64_t width = header_number(file), height = header_number(file);
    if (!is_ppm || header_number(file) != 255) return fail("expected a binary PPM of 8 bits");
    if (height < MODEL_SIZE_0_MIN || height > MODEL_SIZE_0_MAX || width < MODEL_SIZE_1_MIN ||
        width > MODEL_SIZE_1_MAX)
        return fail("the image is too large or too small");
    std::vector<uint8_t> frame(height * width * 3);
    if (!file.ignore().read(reinterpret_cast<char *>(frame.data()), frame.size()))
        return fail("the image is cut short");

    std::vector<char> arena(MODEL_ARENA_BYTES), pool(MODEL_POOL_BYTES);
    std::vector<Score> scores(MODEL_OUTPUT_0_COUNT);
    model_pool_start(pool.data(), std::thread::hardware_concurrency());
    const int64_t status =
        model_run_pooled(pool.data(), arena.data(), frame.data(), scores.data(), height, width);
    model_pool_stop(pool.data());
    if (status) return fail("the model failed with status " + std::to_string(status));

    const auto best = std::max_element(scores.begin(), scores.end()) - scores.begin();
    std::string label = "class " + std::to_string(best);
    if (count > 2) {
        std::ifstream labels(arguments[2]);
        for (auto line = best; line >= 0; line--)
            if (!std::getline(labels, label)) return fail("there is no label for the best class");
    }
    std::cout << label << '\n';
}
