from tests.conformance import operator_page, suite


@suite.only_for_listed_onnx
def test_the_page_is_current():
    message = "run `python -m tests.conformance.operator_page`"
    assert operator_page.PAGE.read_text() == operator_page.text(), message
