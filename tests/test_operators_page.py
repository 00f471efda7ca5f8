from docs.generate_operators import PAGE, page


def test_the_page_of_operators_is_current():
    remedy = "run `python -m docs.generate_operators`"
    assert PAGE.read_text(encoding="utf-8") == page(), remedy
