"""Strings, maps, sequences and optionals as inputs and outputs, against ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime as theirs
import pytest

import ulna
from tests.support.onnx_cases import assert_matches
from ulna import onnxruntime as ours

STATE = ours.capi.onnxruntime_pybind11_state


def model(text, classical=3):
    header = f'<ir_version: 10, opset_import: ["" : 19, "ai.onnx.ml" : {classical}]> g'
    return onnx.parser.parse_model(header + text.replace("ml.", "ai.onnx.ml.")).SerializeToString()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected]
        assert_same([*found.values()], [*expected.values()])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4)
    elif expected is not None and expected.dtype == object:
        assert (found.dtype, found.shape) == (object, expected.shape)
        assert repr(found.tolist()) == repr(expected.tolist())
    elif expected is not None:
        assert_matches(found, expected, rtol=1e-4, atol=1e-6)


def check(source, *feeds):
    session, peer = ours.InferenceSession(source), theirs.InferenceSession(source)
    found, expected = (
        [(arg.name, arg.type, arg.shape) for arg in each.get_inputs() + each.get_outputs()]
        for each in (session, peer)
    )
    assert found == expected
    for feed in feeds:
        for names in (None, [peer.get_outputs()[-1].name]):
            assert_same(session.run(names, feed), peer.run(names, feed))


def texts(*rows):
    return np.array(rows, object)


def classifier(kind, labels):
    """As scikit-learn's converter writes one."""
    own, zipped = ("strings", "strings") if kind == "string" else ("ints", "int64s")
    return model(f"""(float[?, 2] x) => ({kind}[?] label, seq(map({kind}, float)) chances) {{
        best, scores = ml.LinearClassifier<classlabels_{own} = {labels}, post_transform = "SOFTMAX",
            coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], intercepts = [0.0, 0.1, 0.2]>(x)
        label = Identity(best)
        chances = ml.ZipMap<classlabels_{zipped} = {labels}>(scores) }}""")


ANIMALS = classifier("string", '["zèbre", "cat", "dog"]')
X = np.float32([[2, 0], [0, 2], [-2, -2], [3, 1]])


@pytest.mark.parametrize("source", [ANIMALS, classifier("int64", [9, -1, 4])], ids=["text", "int"])
def test_a_classifier_gives_labels_and_maps(source):
    check(source, {"x": X}, {"x": X[:1].tolist()}, {"x": X[:0]})


def test_a_model_gives_class_numbers_and_a_matrix_wherever_it_came_from(tmp_path):
    cold = ulna.load(ANIMALS, cache_dir=tmp_path)
    cold.run(X)
    warm = ulna.load(ANIMALS, cache_dir=tmp_path)
    labels, maps = theirs.InferenceSession(ANIMALS).run(None, {"x": X})
    for loaded in (cold, warm, warm.clone(), pickle.loads(pickle.dumps(warm))):
        numbers, chances = loaded.run(X).values()
        assert [loaded.metadata["strings"][number] for number in numbers] == labels.tolist()
        np.testing.assert_array_equal(numbers, chances.argmax(1))
        keys = loaded.metadata["map_keys"]["chances"]
        np.testing.assert_allclose(chances, [[row[key] for key in keys] for row in maps], 1e-4)
    assert (bool(cold.compilations), warm.compilations) == (True, 0)


def test_labels_may_come_from_a_table():
    check(
        model("""(float[n, 2] x) => (string[n] label, string[2] both)
            <string[2] classes = {"no", "yes"}> {
            best = ArgMax<axis = 1, keepdims = 0>(x)
            chosen = Gather(classes, best)
            label = Cast<to = 8>(chosen)
            both = Constant<value_strings = ["yes", "maybe"]>() }"""),
        {"x": X},
    )


def test_categories_are_imputed_and_encoded():
    source = model("""(string[n, 1] a, string[n, 1] b) => (float[n, 2, 3] hot, int64[n, 2] order,
        bool[n, 1] same, string[n, 2] filled) <string[1] missing = {"none"}> {
        both = Concat<axis = 1>(a, b)
        gap = ml.LabelEncoder<keys_strings = [""], values_int64s = [1], default_int64 = 0>(both)
        is_gap = Cast<to = 9>(gap)
        filled = Where(is_gap, missing, both)
        hot = ml.OneHotEncoder<cats_strings = ["red", "none", "green"]>(filled)
        order = ml.CategoryMapper<cats_strings = ["green", "red"], cats_int64s = [5, 6]>(filled)
        same = Equal(a, b) }""")
    a, b = texts(["red"], [""], ["new"], ["new"]), texts(["green"], ["red"], ["other"], ["new"])
    numbers = texts([1], [np.nan], [None], ["red"])
    check(source, {"a": a, "b": b}, {"a": a.astype(str), "b": b.tolist()}, {"a": a, "b": numbers})


LOOKUPS = {
    'ml.LabelEncoder<keys_int64s = [0, 2], values_strings = ["a", "b"]>': 3,
    'ml.LabelEncoder<classes_strings = ["a", "b"], default_string = "?">': 1,
    'ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [2, 0], default_string = "?">': 3,
    "ml.LabelEncoder<keys_tensor = int64[2] {0, 2}, values_tensor = string[2] "
    '{"a", "b"}, default_tensor = string[1] {"?"}>': 4,
}


@pytest.mark.parametrize("lookup", LOOKUPS, ids=range(len(LOOKUPS)))
def test_integers_are_looked_up_as_strings(lookup):
    source = model(f"(int64[n] x) => (string[n] y) {{ y = {lookup}(x) }}", LOOKUPS[lookup])
    check(source, {"x": np.arange(4)})


def test_a_dict_is_vectorized():
    source = model("""(map(string, float) x) => (float[1, 2] y) {
        row = ml.DictVectorizer<string_vocabulary = ["b", "a"]>(x)  y = Neg(row) }""")
    check(source, {"x": {"a": 1.5, "z": 2.0}}, {"x": {"a": 1.0, "b": 2.0}})


def test_layers_that_need_the_characters_are_refused_by_name():
    source = model("""(string[n] x) => (float[n] y, string[m] z) {
        [parse] y = Cast<to = 1>(x)  [lower] z = StringNormalizer(x) }""")
    with pytest.raises(
        STATE.NotImplemented, match=r"(?s)Cast 'parse': strings.*Normalizer 'lower'"
    ):
        ours.InferenceSession(source)


PAIR = model("""(float[n, 2] x) => (seq(float) y, seq(float) none) {
    sums = ReduceSum<keepdims = 0>(x)  y = SequenceConstruct(x, sums)  none = SequenceEmpty() }""")


def test_a_sequence_of_known_length_is_an_output_for_each_tensor():
    check(PAIR, {"x": X}, {"x": X[:1]})
    names = [info.name for info in ulna.load(PAIR).outputs]
    assert names == ["y[0]", "y[1]", "none.elements", "none.shapes"]


@pytest.mark.parametrize("source", [ANIMALS, PAIR], ids=["classifier", "sequences"])
def test_outputs_need_no_declared_type(source):
    proto = onnx.load_from_string(source)
    for output in proto.graph.output:
        output.ClearField("type")
    check(proto.SerializeToString(), {"x": X})


def test_a_run_may_decide_the_length_of_a_sequence():
    source = model("(float[n, 2] x) => (seq(float) y) { y = SplitToSequence<keepdims = 0>(x) }")
    check(source, {"x": X}, {"x": X[:1]})
    elements, shapes = ulna.load(source).run(X[:2]).values()
    assert (elements.tolist(), shapes.tolist()) == ([2, 0, 0, 2], [1, 2, 1, 2])


APPEND = model("""(seq(float) s, float[2] x) => (seq(float) y, int64 length) {
    y = SequenceInsert(s, x)  length = SequenceLength(s) }""")


def test_a_sequence_is_an_input():
    sequences = [], [X], [X[0], X[:0], X.T, np.array(1, np.float32)], [X + 1]
    check(APPEND, *({"s": sequence, "x": X[1]} for sequence in sequences))


def test_a_sequence_of_strings_passes_through():
    source = model("(seq(string) s) => (seq(string) y) { y = Identity(s) }")
    check(source, {"s": [texts("a", "b"), texts(["c"])]})


def test_a_packed_sequence_is_checked():
    loaded, elements = ulna.load(APPEND), X.ravel()
    with pytest.raises(ulna.InputError, match="rank and then its sizes"):
        loaded.run(elements, np.int64([2, 4]), X[0])
    with pytest.raises(ulna.InputError, match="need 9 elements, but there are 8"):
        loaded.run(elements, np.int64([1, 9]), X[0])


def test_an_optional_tensor_is_given_or_omitted():
    source = model("""(float[n] x, optional(float[n]) bias) => (float[n] y, optional(float[n]) z) {
        has = OptionalHasElement(bias)
        y = If(has) <
            then_branch = g () => (float[n] a) { b = OptionalGetElement(bias)  a = Add(x, b) },
            else_branch = g () => (float[n] c) { c = Neg(x) }>
        z = Identity(bias) }""")
    check(source, {"x": X[0], "bias": X[1]}, {"x": X[0]}, {"x": X[:, 0], "bias": None})


def test_optional_strings_are_given_or_omitted():
    source = model("""(string[1] x, optional(string[1]) more)
        => (string[2] y, optional(string[1]) z) {
        known = Constant<value_strings = ["a"]>()
        y = Concat<axis = 0>(x, known)
        z = Identity(more) }""")
    check(source, {"x": texts("b")}, {"x": texts("a"), "more": texts("c")})


def test_an_optional_sequence_is_given_or_omitted():
    source = model("""(optional(seq(float)) s) => (bool has, optional(seq(float)) y) {
        has = OptionalHasElement(s)  y = Identity(s) }""")
    check(source, {}, {"s": []}, {"s": [X, X[0]]}, {"s": None})


def test_a_run_may_decide_whether_an_output_is_there():
    source = model("""(float[2] x, bool wanted) => (optional(float[2]) y) { y = If(wanted) <
        then_branch = g () => (optional(float[2]) a) { a = Optional(x) },
        else_branch = g () => (optional(float[2]) b) { b = Optional<type = float[2]>() }> }""")
    check(source, *({"x": X[0], "wanted": np.array(wanted)} for wanted in (True, False)))


NEEDS = model("(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }")
ECHO = model("(string[n] x) => (string[n] y) { y = Identity(x) }")
MISTAKES = {
    "an omitted input is read": (NEEDS, {}),
    "an optional of another shape": (NEEDS, {"x": X}),
    "numbers for strings": (ECHO, {"x": np.arange(2)}),
    "strings for numbers": (ANIMALS, {"x": X.astype(object)}),
    "a tensor for a sequence": (APPEND, {"s": X, "x": X[0]}),
}


@pytest.mark.parametrize(("source", "feed"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_input_is_an_invalid_argument(source, feed):
    for engine in (ours, theirs):
        with pytest.raises(engine.capi.onnxruntime_pybind11_state.InvalidArgument):
            engine.InferenceSession(source).run(None, feed)
