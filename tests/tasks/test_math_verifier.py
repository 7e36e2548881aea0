"""The rules of the math verifier. Every case here is model-written and model-labelled."""

import json
from pathlib import Path

import pytest

from toolgym import InputError
from toolgym_tasks.math.verifier import extract_answer, verify_math

CASES = [
    json.loads(line) for line in Path(__file__).with_name("math_cases.jsonl").read_text("utf-8").splitlines()
]

# Each line is: reference ¦ right answers ¦ wrong answers, with ; between answers.
VARIANTS = r"""
57 ¦ 057 ; +57 ; 57. ; 57.00 ; \mathbf{57} ; \text{57} ; {57} ; (57) ; $57$ ; \,57\, ; \displaystyle 57 ; 57^{\text{th}} ; 57th ; \textbf{(57) } ; \boxed{57} ¦ 5 7 ; -57 ; 5.7 ; 57x ; 57! ; 57^2 ; 57i ; 57\pi ; 57e ; 57 x ; 57_8 ; 57m ; 57 ab ; 57\mathrm{i}
1234567 ¦ 1,234,567 ; 1{,}234{,}567 ; 1\,234\,567 ; 1 234 567 ; 1,\!234,\!567 ; \$1,234,567.00 ; 1,234,567 \text{ people} ¦ 1,234,576 ; 12,34,567 ; 1, 234, 567 ; 1.234567
100, 200 ¦ 100,200 ; 200,100 ; \{200,100\} ; 100 \text{ and } 200 ¦ 100200 ; 100 ; (100,200)
100200 ¦ 100,200 ; \frac{200,400}{2} ¦ 100, 200 ; (100,200)
(1000, 2500) ¦ (1,000, 2,500) ; (1{,}000, 2{,}500) ¦ (1, 0, 2, 500)
\$18.90 ¦ 18.9 ; $18.90 ; 18.90 \text{ dollars} ; \text{\$}18.90 ; \$18.90 \text{ USD} ; 18.9\$ ¦ €18.90 ; 18.9 \text{ cents} ; \$1890
-120 ¦ -\$120 ; \$-120 ; - 120 ; –120 ¦ \$120
18 \text{ cm} ¦ 18 ; 18cm ; 18 centimeters ; 18\,\mathrm{cm} ; 18\mbox{ centimetres} ; \text{18 cm} ; 18~\text{cm}. ; 18 \text{ cm long} ¦ 18 \text{ m} ; 18 mm ; 18 \text{ cm}^2 ; 180 \text{ mm} ; 18\% ; 18^\circ ; \$18
15\mbox{ cm}^2 ¦ 15 ; 15 \text{ square centimeters} ; 15 cm² ; 15\text{ cm}^{2} ; 15 \text{ sq. cm} ; 15\,\mathrm{cm^2} ; 15 \text{ cm squared} ¦ 15 \text{ cm} ; 15 \text{ cm}^3 ; 225 ; 15 \text{ m}^2
72 \text{ km/h} ¦ 72 \text{ kilometers per hour} ; 72 kph ; 72 \frac{\text{km}}{\text{h}} ; 72\text{ km}/\text{hr} ¦ 72 mph ; 72 \text{ km} ; 72 \text{ m/s}
5 \text{ apples} ¦ 5 ; 5 apples ; 5 \text{ red apples} ¦ 5 \text{ oranges}
5 ¦ 5 m ; 5 \text{ students} ; 5 boxes ; 5 \text{ m/s}^2 ; 5 \text{ years old} ; 5 \text{ times} ; 5 \text{ more apples} ; 5^\circ\text{C} ; x = 2+3 = 5 ; 2+3=5 ; 5 = x ; \text{Area} = 5 ; f(2) = 5 ; \{5\} ; \sqrt{25} ; 5 \text{ or } 5.0 ; AB = 5 \text{ cm} ; \text{Answer: } 5 ¦ 5 \text{ or more} ; 5 \text{ or six} ; 5 \text{ (or 6)} ; 5 \text{ at least} ; 5 \text{ maybe} ; \text{at least } 5 ; 5 million ; 5 \text{ squared} ; 5 \text{ and a half} ; 5 \text{ cm or 6 cm} ; \pm 5 ; 5 \pm 1 ; 5+ ; 5? ; 4-5 ; x = 4 = 5 ; x = 5 = 4 ; 2x = 5 ; x \ne 5 ; x \le 5 ; \approx 5 ; [5, 6] ; 2(3) ; 5 \text{ is wrong} ; 5\phantom{6} ; \cancel{5} ; x=5, y=6 ; 5 \text{ thirds} ; 5 \approx 6 \text{ or } 7
6 ¦ 2(3) ; 3! ; \binom{4}{2} ; 2 \times 3 ; 2*3 ; 12 \div 2 ; |-6| ; \lfloor 6.5 \rfloor ; \log_2 64 ; \log_{10} 1000000 ¦ 2 3 ; 3!! ; \frac{6}{0} ; \sum_{k=1}^{3} k
5000000 ¦ 5 million ; \$5 \text{ million} ; 5 \times 10^6 ; 5e6 ; 5 \cdot 10^{6} ; 5×10⁶ ; 0.005 \text{ billion dollars} ¦ 5 ; 5 billion ; 5 \times 10^5
.0000672 ¦ 6.72 \times 10^{-5} ; 6.72e-5 ; 6.72E-05 ; 6.72 \cdot 10^-5 ¦ 6.72 \times 10^{5} ; 0.000067
50 ¦ 50\% ; 50% ; 50 \text{ percent} ¦ 0.5 ; 0.5\%
0.5 ¦ 50\% ; \frac12 ; \tfrac 1 2 ; \dfrac{2}{4} ; ½ ; .5 ; 1 / 2 ; {1 \over 2} ; 2^{-1} ; \sin 30^\circ ; \cos\frac{\pi}{3} ; 1:2 ; \frac{-1}{-2} ¦ 5\% ; 50 ; \frac21 ; 0.4999999999999999999999 ; \sin 30
50\% ¦ 50 ; 0.5 ; \frac{1}{2} ; 50.0\,\% ¦ 0.5\% ; 5000\% ; 50^\circ
33\frac{1}{3}\% ¦ \frac{100}{3}\% ; 33.\overline{3}\% ; \frac13 ¦ 33.3\% ; 33\%
90^\circ ¦ 90 ; 90° ; 90^{\circ} ; 90 \text{ degrees} ; 90\degree ; \angle ABC = 90^\circ ; \theta = 90^\circ ¦ 90 \text{ radians} ; 270^\circ
20^\circ C ¦ 20 \text{ degrees Celsius} ; 20℃ ; 20^\circ ¦ 20^\circ F
\frac{1}{3} ¦ 0.\overline{3} ; 0.\bar3 ; 0.(3) ; 0.\dot{3} ; 0.33\overline{33} ; \frac{1}{3} \approx 0.33 ¦ 0.333333333333333333333333 ; 0.3 ; 0.33... ; \frac{1}{3} = 0.33
-\frac{7}{2} ¦ -3\frac12 ; -3 1/2 ; -3½ ; \frac{7}{-2} ; -3.5 ; -\left(\frac{7}{2}\right) ¦ -\frac32 ; -2.5 ; -31/2
\pi ¦ π ; pi ; \frac{2\pi}{2} ; 4\arctan 1 ; 4\tan^{-1}(1) ; \pi \approx 3.14 ¦ 3.14159265358979323846264338327950288419716939937510582097494459 ; \frac{22}{7} ; \pi + 10^{-200}
\sqrt{2} ¦ √2 ; \sqrt2 ; sqrt(2) ; 2^{1/2} ; 2^{0.5} ; \frac2{\sqrt2} ; \sqrt{3+2\sqrt2}-1 ; \sqrt{2} \text{ m} ; \sqrt[4]{4} ¦ 1.4142135623730950488016887242096980785696718753769 ; -\sqrt2 ; \pm\sqrt2 ; \sqrt{2} m
6\sqrt{3} ¦ 6\sqrt(3) ; √108 ; 6√3 ; \sqrt{3}\cdot 6 ; \frac{18}{\sqrt 3} ; 6\sqrt{3} \text{ square units} ¦ 6 ; 18
-2 ¦ \sqrt[3]{-8} ; 2i^2 ; 2e^{i\pi} ¦ \sqrt{-4}
1 ¦ \sqrt[3]{2+\sqrt5}+\sqrt[3]{2-\sqrt5} ; 0.\overline{9} ; \sin^2 x+\cos^2 x ; \ln e ¦ 1 = 1 = 2 ; x = x ; \text{True} ; \frac{0}{0} ; \frac{\infty}{\infty}
\ln 8 ¦ \ln 2 \cdot 3 ; \ln(2) + \ln(4) ; \ln 2^3 ; ln(8) ; \ln(2) \cdot 3 ¦ \log 8 ; \ln 6 ; 2.0794415416798357
x^2+2x+1 ¦ (x+1)^2 ; 1+x(x+2) ; x²+2x+1 ; y = (1+x)^{2} ; f(x) = x**2+2*x+1 ¦ (y+1)^2 ; X^2+2X+1 ; x^2+2x+1=0 ; (x-1)^2
\frac{x}{10} ¦ 0.1x ; x/10 ¦ 0.10000000000000001x
\sin 2x ¦ 2\sin x\cos x ; 2\sin(x)\cos(x) ¦ 2\sin x
\cot x ¦ \frac{\cos x}{\sin x} ; \frac{1}{\tan(x)} ¦ \tan x
|x| ¦ \sqrt{x^2} ; \left|-x\right| ¦ x
2\pi rh ¦ 2 h r \pi ; 2\pi r h ¦ 2\pi r ; 2\pi
2m ¦ m+m ; 2 m ¦ 2
ab+cd ¦ dc+ba ¦ ac+bd
a_1+2^{n+1} ¦ 2\cdot 2^n + a_{1} ¦ a_2+2^{n+1}
2^{2024} ¦ 4^{1012} ¦ 2^{2024}+1
\infty ¦ ∞ ; +\infty ; \text{infinity} ¦ -\infty ; \frac{1}{0}
5-3i ¦ 5 - 3\mathrm{i} ; z = 5-3i ; \frac{34}{5+3i} ¦ 5 ; 5-3j
1 \pm \sqrt{19} ¦ 1+\sqrt{19}, 1-\sqrt{19} ; x = 1 ± √19 ; \frac{2\pm\sqrt{76}}{2} ; \{1\mp\sqrt{19}\} ; x_1 = 1-\sqrt{19}, x_2 = 1+\sqrt{19} ¦ 1+\sqrt{19} ; -1\pm\sqrt{19}
\{2,5,11\} ¦ 11, 5, 2 ; \left\{5,2,11\right\} ; 2, 5, \text{ and } 11 ; x \in \{2,5,11\} ; {2,5,11} ; \{2,2,5,11\} ; x = 2, 5, 11 ¦ (2,5,11) ; 2,5,11,12 ; 2,5,5 ; \emptyset
\emptyset ¦ \{\} ; ∅ ; \text{no solution} ¦ 0 ; \{0\}
(2,7] ¦ 2 < x \le 7 ; 7 \geq x > 2 ; 2<x≤7 ; x \in (2, 7] ; \{x \mid 2 < x \leq 7\} ; x > 2 \text{ and } x <= 7 ¦ (2,7) ; 2, 7 ; x>2 \text{ or } x \le 7 ; 2 < x ; 2 < 2x \le 7
x \ge 4 ¦ [4,\infty) ; 4 \le x ; [4, +∞) ¦ x > 4 ; x \le 4 ; y \ge 4 ; 4 ; x = 4
(-\infty, 2) \cup (3, \infty) ¦ x<2 \text{ or } x>3 ; (3,∞)∪(-∞,2) ; (-\infty, 2) U (3, \infty) ¦ (2,3) ; x<2 ; x<2 \text{ and } x>3 ; (-\infty,2]\cup(3,\infty)
(-\infty, 2) \cup (2, \infty) ¦ x \neq 2 ; \mathbb{R} \setminus \{2\} ¦ \mathbb{R}
(2,12) \cup (12,102) ¦ (12, 102) \cup (2, 12) ¦ (2,102)
(-\infty,\infty) ¦ \mathbb{R} ; \text{all real numbers} ¦ (0,\infty)
x+y<3 ¦ 6 > 2x+2y ¦ x+y \le 3 ; x+y>3 ; 0<1
(8,3) ¦ x=8, y=3 ; y=3, x=8 ; (y,x)=(3,8) ; (8.0, \sqrt9) ; \langle 8,3\rangle ; P = (8,3) ; \begin{pmatrix}8\\3\end{pmatrix} ; (x=8, y=3) ¦ x=3, y=8 ; \{8,3\} ; [8,3] ; (8,3,0) ; (8,3) \text{ or } (3,8) ; (8 \text{ or } 3)
x=1, y=2 ¦ (1,2) ; y=2 \text{ and } x=1 ; 1, 2 ¦ x=2, y=1 ; 2, 1 ; a=1, b=2
(1,2), (3,4) ¦ (3,4), (1,2) ; \{(1,2),(3,4)\} ; (x,y)=(1,2) \text{ or } (x,y)=(3,4) ¦ (2,1), (3,4) ; (1,2)
\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix} ¦ \begin{bmatrix}0.2\\-\frac{18}{5}\\\end{bmatrix} ; \left(\begin{array}{c}0.2\\-3.6\end{array}\right) ; (0.2,-3.6) ; \frac{1}{5}\begin{pmatrix}1\\-18\end{pmatrix} ; \begin{pmatrix}0.2\\[4pt]-3.6\end{pmatrix} ¦ \begin{pmatrix}0.2&-3.6\end{pmatrix} ; \begin{vmatrix}0.2\\-3.6\end{vmatrix}
2x+5y=20 ¦ 4x+10y=40 ; y = 4-\frac{2}{5}x ; 20=5y+2x ; -2x-5y+20=0 ¦ 0=0 ; x=x ; 2x+5y=2x+5y ; 20 ; 2x+5y ; x(2x+5y-20)=0 ; 2x+5y \le 20
y=4x-9 ¦ 4x-9 ; 4x-y=9 ; 4x-9=y ; x=\frac{y+9}{4} ; f(x)=4x-9 ¦ x=4y-9 ; y=y ; z=4x-9
x=5 ¦ 5 ; x = 5.0 ; 5=x ; x = \frac{10}{2} = 5 ¦ y=5 ; 2x+3=13 ; x=5 \text{ or } x=6 ; 5=5=6
52_8 ¦ 52_{8} ; 52₈ ; 52 ; (52)_8 ; 52 \text{ base } 8 ¦ 52_9 ; 42 ; 528 ; 53_8
\text{4:30 p.m.} ¦ 4:30 \text{ PM} ; 4:30pm ; 16:30 ; 4:30 ; 04:30\,\text{p.m.} ; 4{:}30 \text{ pm} ¦ 4:30 \text{ a.m.} ; 2:15 ; 4:03 pm ; 430
3:4 ¦ 3 : 4 ; \frac34 ; 6:8 ¦ 4:3
\text{(C)} ¦ C ; (C) ; \textbf{(C)} ; \text{C} ; c ; C) ; \textbf{(C) } 12 ; \text{Option C} ¦ B ; (C) \text{ or } (D) ; C, D ; (C) (D) ; CD ; \text{not } C
\text{east} ¦ East ; \textbf{EAST} ; \text{east.} ¦ seat ; \text{west} ; \text{east or west} ; \text{not east} ; \text{north east}
\text{no} ¦ No ¦ on ; \text{yes}
"""
ROWS = [line.split(" ¦ ") for line in VARIANTS.strip().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_cases_that_published_graders_get_wrong(case):
    assert verify_math(case["response"], case["reference"]).score == case["correct"]


@pytest.mark.parametrize(("reference", "right", "wrong"), ROWS, ids=[row[0] for row in ROWS])
def test_ways_to_write_an_answer(reference, right, wrong):
    labels = {reference: 1, **dict.fromkeys(right.split(" ; "), 1), **dict.fromkeys(wrong.split(" ; "), 0)}
    misjudged = [
        text for text, label in labels.items() if verify_math(rf"\boxed{{{text}}}", reference).score != label
    ]
    assert misjudged == []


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
