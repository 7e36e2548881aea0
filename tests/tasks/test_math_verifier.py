"""The rules of the math verifier. Every case here is model-written and model-labelled."""

import json
from pathlib import Path

import pytest

from toolgym import InputError
from toolgym_tasks.math.verifier import extract_answer, verify_math

CASES = [
    json.loads(line) for line in Path(__file__).with_name("math_cases.jsonl").read_text("utf-8").splitlines()
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_cases_that_published_graders_get_wrong(case):
    assert verify_math(case["response"], case["reference"]).score == case["correct"]


@pytest.mark.parametrize(
    "response",
    [
        r"\fbox{5}",
        r"so $\boxed 5$ it is",
        r"\(\boxed 5\).",
        r"\boxed {5}",
        r"\boxed{4} is wrong, or so I think. \boxed{5}",
        r"$\boxed{\frac{10}{2}}$ or $\boxed{5}$",
        r"\boxed{4}</think>\boxed{5}",
        "#### 4\nThe answer is 5",
        "####5",
        'The answer is "5" (see above).',
        "#### $5",
        "#### 5 apples\nThanks!",
        "The answer is 5.\n\n#### Check\nIt fits.",
        "The final answer is: $5$. I hope it is correct.",
        "**The answer is 5.**",
        "**The answer is:** 5",
        "The answer is **5** apples.",
        "The answer is\n\\[\n5\n\\]\nas required",
        "THE ANSWER IS 5 because 2 + 3 = 5.",
        "The answer is 5, which is odd.",
        "The answer is \\(x = 5\\).",
    ],
)
def test_responses_that_answer_five(response):
    assert verify_math(response, "5").score == 1


@pytest.mark.parametrize(
    "response",
    [
        "5",
        r"\boxed{5",
        r"\boxed{5} no wait \boxed{6",
        r"\boxed{5} \boxed{}",
        r"<think>\boxed{5}",
        r"<think>a</think><think>\boxed{5}",
        r"<think>The answer is 5</think> I give up.",
        r"$\boxed{4}$ or $\boxed{5}$",
        r"\boxed{4} \text{ or } \boxed{5}",
        r"\boxed{6} #### 5",
        r"\boxed 56",
        "The answer is 5 or 6.",
        "The answer is 5, or maybe 6.",
        "The answer is 5. Or maybe 6.",
        "The answer is 5\nor 6",
        "The answer is **5** or **6**.",
        "The answer is $5$ or $6$.",
        "The answer is not 5.",
        "The answer isn't 5.",
        "The answer is 5.5.",
        "The answer is at most 5.",
        "#### 5, 6, 7",
        "#### 5 6",
    ],
)
def test_responses_that_do_not_answer_five(response):
    assert verify_math(response, "5").score == 0


def test_extraction_keeps_the_models_own_notation():
    assert extract_answer(r"So \boxed{\left\{\dfrac{1}{2}\right.} holds") == r"\left\{\dfrac{1}{2}\right."
    assert extract_answer("No idea.") is None


def test_a_reason_names_both_answers():
    assert verify_math(r"\boxed{4}", "5").reason == "expected 5, got 4"


@pytest.mark.parametrize("reference", ["", " ", r"\text{}", "7^{7^{7^{7}}}", "1" * 1001, "(" * 30 + ")" * 30])
@pytest.mark.parametrize("response", ["", r"\boxed{7^{7^{7^{7}}}}"])
def test_an_unusable_reference_is_never_a_score(response, reference):
    with pytest.raises(InputError, match="reference"):
        verify_math(response, reference)
