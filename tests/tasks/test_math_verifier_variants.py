"""Right and wrong ways to write an answer of each kind. All are model-written and model-labelled."""

import re

import pytest

from toolgym_tasks.math.verifier import verify_math

# A reference, then answers to it with " ; " between them.
VARIANTS = r"""
57
  right: 057 ; +57 ; 57. ; 57.00 ; \mathbf{57} ; \text{57} ; {57} ; (57) ; $57$ ; \,57\, ; \displaystyle 57
  right: 57^{\text{th}} ; 57th ; \textbf{(57) } ; \boxed{57}
  wrong: 5 7 ; -57 ; 5.7 ; 57x ; 57! ; 57^2 ; 57i ; 57\pi ; 57e ; 57 x ; 57_8 ; 57m ; 57 ab ; 57\mathrm{i}
1234567
  right: 1,234,567 ; 1{,}234{,}567 ; 1\,234\,567 ; 1 234 567 ; 1,\!234,\!567 ; \$1,234,567.00
  right: 1,234,567 \text{ people}
  wrong: 1,234,576 ; 12,34,567 ; 1, 234, 567 ; 1.234567
100, 200
  right: 100,200 ; 200,100 ; \{200,100\} ; 100 \text{ and } 200
  wrong: 100200 ; 100 ; (100,200)
100200
  right: 100,200 ; \frac{200,400}{2}
  wrong: 100, 200 ; (100,200)
(1000, 2500)
  right: (1,000, 2,500) ; (1{,}000, 2{,}500)
  wrong: (1, 0, 2, 500)
\$18.90
  right: \$18.90/\text{hour}
  right: 18.9 ; $18.90 ; 18.90 \text{ dollars} ; \text{\$}18.90 ; \$18.90 \text{ USD} ; 18.9\$
  wrong: €18.90 ; 18.9 \text{ cents} ; \$1890
-120
  right: -\$120 ; \$-120 ; - 120 ; –120
  wrong: \$120
18 \text{ cm}
  right: 18 ; 18cm ; 18 centimeters ; 18\,\mathrm{cm} ; 18\mbox{ centimetres} ; \text{18 cm} ; 18~\text{cm}.
  right: 18 \text{ cm long}
  wrong: 18 \text{ m} ; 18 mm ; 18 \text{ cm}^2 ; 180 \text{ mm} ; 18\% ; 18^\circ ; \$18
15\mbox{ cm}^2
  right: 15 ; 15 \text{ square centimeters} ; 15 cm² ; 15\text{ cm}^{2} ; 15 \text{ sq. cm}
  right: 15\,\mathrm{cm^2} ; 15 \text{ cm squared}
  wrong: 15 \text{ cm} ; 15 \text{ cm}^3 ; 225 ; 15 \text{ m}^2
72 \text{ km/h}
  right: 72 \text{ kilometers per hour} ; 72 kph ; 72 \frac{\text{km}}{\text{h}} ; 72\text{ km}/\text{hr}
  wrong: 72 mph ; 72 \text{ km} ; 72 \text{ m/s}
5 \text{ apples}
  right: 5 ; 5 apples ; 5 \text{ red apples}
  wrong: 5 \text{ oranges}
5
  right: \color{red}{5} ; \textcolor{blue}{5} ; \Large 5 ; ５ ; \text{The answer is } 5 ; {\sqrt{25}}
  wrong: \text{not } x = 5 ; \text{maybe} = 5 ; 5\text{k} ; 5 \text{ M} ; 5 \text{ grand} ; (5]
  right: 5 m ; 5 \text{ students} ; 5 boxes ; 5 \text{ m/s}^2 ; 5 \text{ years old} ; 5 \text{ times}
  right: 5 \text{ more apples} ; 5^\circ\text{C} ; x = 2+3 = 5 ; 2+3=5 ; 5 = x ; \text{Area} = 5 ; f(2) = 5
  right: \{5\} ; \sqrt{25} ; 5 \text{ or } 5.0 ; AB = 5 \text{ cm} ; \text{Answer: } 5
  wrong: 5 \text{ or more} ; 5 \text{ or six} ; 5 \text{ (or 6)} ; 5 \text{ at least} ; 5 \text{ maybe}
  wrong: \text{at least } 5 ; 5 million ; 5 \text{ squared} ; 5 \text{ and a half} ; 5 \text{ cm or 6 cm}
  wrong: \pm 5 ; 5 \pm 1 ; 5+ ; 5? ; 4-5 ; x = 4 = 5 ; x = 5 = 4 ; 2x = 5 ; x \ne 5 ; x \le 5 ; \approx 5
  wrong: [5, 6] ; 2(3) ; 5 \text{ is wrong} ; 5\phantom{6} ; \cancel{5} ; x=5, y=6 ; 5 \text{ thirds}
  wrong: 5 sin x ; 5|^{6} ; 5 \approx 6 \text{ or } 7
6
  right: 2(3) ; 3! ; \binom{4}{2} ; 2 \times 3 ; 2*3 ; 12 \div 2 ; |-6| ; \lfloor 6.5 \rfloor ; \log_2 64
  right: \log_{10} 1000000
  wrong: 2 3 ; 3!! ; \frac{6}{0} ; \sum_{k=1}^{3} k
5000000
  right: 5 million ; \$5 \text{ million} ; 5 \times 10^6 ; 5e6 ; 5 \cdot 10^{6} ; 5×10⁶
  right: 0.005 \text{ billion dollars}
  wrong: 5 ; 5 billion ; 5 \times 10^5
.0000672
  right: 6.72 \times 10^{-5} ; 6.72e-5 ; 6.72E-05 ; 6.72 \cdot 10^-5
  wrong: 6.72 \times 10^{5} ; 0.000067
50
  right: 50\% ; 50% ; 50 \text{ percent}
  wrong: 0.5 ; 0.5\%
0.5
  right: 50\% ; \frac12 ; \tfrac 1 2 ; \dfrac{2}{4} ; ½ ; .5 ; 1 / 2 ; {1 \over 2} ; 2^{-1} ; \sin 30^\circ
  right: \cos\frac{\pi}{3} ; \cos \pi/3 ; 1:2 ; \frac{-1}{-2}
  wrong: 5\% ; 50 ; \frac21 ; 0.4999999999999999999999 ; \sin 30
50\%
  right: 50 ; 0.5 ; \frac{1}{2} ; 50.0\,\%
  wrong: 0.5\% ; 5000\% ; 50^\circ
33\frac{1}{3}\%
  right: \frac{100}{3}\% ; 33.\overline{3}\% ; \frac13
  wrong: 33.3\% ; 33\%
90^\circ
  right: 90 ; 90° ; 90^{\circ} ; 90 \text{ degrees} ; 90\degree ; \angle ABC = 90^\circ ; \theta = 90^\circ
  wrong: 90 \text{ radians} ; 270^\circ
20^\circ C
  right: 20 \text{ degrees Celsius} ; 20℃ ; 20^\circ
  wrong: 20^\circ F
\frac{1}{3}
  right: 0.\overline{3} ; 0.\bar3 ; 0.(3) ; 0.\dot{3} ; 0.33\overline{33} ; \frac{1}{3} \approx 0.33
  wrong: 0.333333333333333333333333 ; 0.3 ; 0.33... ; \frac{1}{3} = 0.33
-\frac{7}{2}
  right: -3\frac12 ; -3 1/2 ; -3½ ; \frac{7}{-2} ; -3.5 ; -\left(\frac{7}{2}\right)
  wrong: -\frac32 ; -2.5 ; -31/2
\pi
  right: π ; pi ; \frac{2\pi}{2} ; 4\arctan 1 ; 4\tan^{-1}(1) ; \pi \approx 3.14
  wrong: 3.14159265358979323846264338327950288419716939937510582097494459 ; \frac{22}{7} ; \pi + 10^{-200}
\sqrt{2}
  right: √2 ; \sqrt2 ; sqrt(2) ; 2^{1/2} ; 2^{0.5} ; \frac2{\sqrt2} ; \sqrt{3+2\sqrt2}-1 ; \sqrt{2} \text{ m}
  right: \sqrt[4]{4}
  wrong: 1.4142135623730950488016887242096980785696718753769 ; -\sqrt2 ; \pm\sqrt2 ; \sqrt{2} m
6\sqrt{3}
  right: 6\sqrt(3) ; √108 ; 6√3 ; \sqrt{3}\cdot 6 ; \frac{18}{\sqrt 3} ; 6\sqrt{3} \text{ square units}
  wrong: 6 ; 18
-2
  right: \sqrt[3]{-8} ; 2i^2 ; 2e^{i\pi}
  wrong: \sqrt{-4}
1
  right: \sqrt[3]{2+\sqrt5}+\sqrt[3]{2-\sqrt5} ; 0.\overline{9} ; \sin^2 x+\cos^2 x ; \ln e
  wrong: 1 = 1 = 2 ; x = x ; \text{True} ; \frac{0}{0} ; \frac{\infty}{\infty}
\ln 8
  right: \ln 2 \cdot 3 ; \ln(2) + \ln(4) ; \ln 2^3 ; \ln\frac{4}{2}\cdot 3 ; 3 ln 2 ; \ln|-8| ; ln(8)
  right: \ln(2) \cdot 3
  wrong: \log 8 ; \ln 6 ; 2.0794415416798357
x^2+2x+1
  right: (x+1)^2 ; 1+x(x+2) ; x²+2x+1 ; y = (1+x)^{2} ; f(x) = x**2+2*x+1
  wrong: (y+1)^2 ; X^2+2X+1 ; x^2+2x+1=0 ; (x-1)^2
\frac{x}{10}
  right: 0.1x ; x/10
  wrong: 0.10000000000000001x
\sin 2x
  right: 2\sin x\cos x ; 2\sin(x)\cos(x)
  wrong: 2\sin x
\cot x
  right: \frac{\cos x}{\sin x} ; \frac{1}{\tan(x)}
  wrong: \tan x
|x|
  right: \sqrt{x^2} ; \frac{|x|^3}{x^2} ; ||x|| ; |2x|-|x| ; \left|-x\right|
  wrong: x
2\pi rh
  right: 2 h r \pi ; 2\pi r h
  wrong: 2\pi r ; 2\pi
2\pi
  right: 2\pi \text{ hr} ; 2\pi cm^2
  wrong: 2\pi hr ; 2\pi h
2m
  right: m+m ; 2 m
  wrong: 2
ab+cd
  right: dc+ba
  wrong: ac+bd
a_1+2^{n+1}
  right: 2\cdot 2^n + a_{1}
  wrong: a_2+2^{n+1}
2^{2024}
  right: 4^{1012}
  wrong: 2^{2024}+1
\infty
  right: ∞ ; +\infty ; \text{infinity}
  wrong: -\infty ; \frac{1}{0}
5-3i
  right: 5 - 3\mathrm{i} ; z = 5-3i ; \frac{34}{5+3i}
  wrong: 5 ; 5-3j
1 \pm \sqrt{19}
  right: 1+\sqrt{19}, 1-\sqrt{19} ; x = 1 ± √19 ; \frac{2\pm\sqrt{76}}{2} ; \{1\mp\sqrt{19}\}
  right: x_1 = 1-\sqrt{19}, x_2 = 1+\sqrt{19}
  wrong: 1+\sqrt{19} ; -1\pm\sqrt{19}
\{2,5,11\}
  right: 11, 5, 2 ; \left\{5,2,11\right\} ; 2, 5, \text{ and } 11 ; x \in \{2,5,11\} ; {2,5,11} ; \{2,2,5,11\}
  right: x = 2, 5, 11
  wrong: (2,5,11) ; 2,5,11,12 ; 2,5,5 ; \emptyset
\emptyset
  right: \{\} ; ∅ ; \text{no solution}
  wrong: 0 ; \{0\}
(2,7]
  right: 2 < x \le 7 ; 7 \geq x > 2 ; 2<x≤7 ; x \in (2, 7] ; \{x \mid 2 < x \leq 7\}
  right: x > 2 \text{ and } x <= 7
  wrong: (2,7) ; 2, 7 ; x>2 \text{ or } x \le 7 ; 2 < x ; 2 < 2x \le 7
x \ge 4
  right: [4,\infty) ; 4 \le x ; [4, +∞)
  wrong: x > 4 ; x \le 4 ; y \ge 4 ; 4 ; x = 4
(-\infty, 2) \cup (3, \infty)
  right: x<2 \text{ or } x>3 ; (3,∞)∪(-∞,2) ; (-\infty, 2) U (3, \infty)
  wrong: (2,3) ; x<2 ; x<2 \text{ and } x>3 ; (-\infty,2]\cup(3,\infty)
(-\infty, 2) \cup (2, \infty)
  right: x \neq 2 ; \mathbb{R} \setminus \{2\}
  wrong: \mathbb{R}
(2,12) \cup (12,102)
  right: (12, 102) \cup (2, 12)
  wrong: (2,102)
(-\infty,\infty)
  right: \mathbb{R} ; \text{all real numbers}
  wrong: (0,\infty)
x+y<3
  right: 6 > 2x+2y
  wrong: x+y \le 3 ; x+y>3 ; 0<1
(8,3)
  right: x=8, y=3 ; y=3, x=8 ; (y,x)=(3,8) ; (8.0, \sqrt9) ; \langle 8,3\rangle ; P = (8,3)
  right: \begin{pmatrix}8\\3\end{pmatrix} ; (x=8, y=3)
  wrong: x=3, y=8 ; \{8,3\} ; [8,3] ; (8,3,0) ; (8,3) \text{ or } (3,8) ; (8 \text{ or } 3)
x=1, y=2
  right: (1,2) ; y=2 \text{ and } x=1 ; 1, 2
  wrong: x=2, y=1 ; 2, 1 ; a=1, b=2
(1,2), (3,4)
  right: (3,4), (1,2) ; \{(1,2),(3,4)\} ; (x,y)=(1,2) \text{ or } (x,y)=(3,4)
  wrong: (2,1), (3,4) ; (1,2)
\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}
  right: \begin{bmatrix}0.2\\-\frac{18}{5}\\\end{bmatrix} ; \left(\begin{array}{c}0.2\\-3.6\end{array}\right)
  right: (0.2,-3.6) ; \frac{1}{5}\begin{pmatrix}1\\-18\end{pmatrix}
  right: \begin{pmatrix}0.2\\[4pt]-3.6\end{pmatrix}
  wrong: \begin{pmatrix}0.2&-3.6\end{pmatrix} ; \begin{vmatrix}0.2\\-3.6\end{vmatrix}
2x+5y=20
  right: 4x+10y=40 ; y = 4-\frac{2}{5}x ; 20=5y+2x ; -2x-5y+20=0
  wrong: 0=0 ; x=x ; 2x+5y=2x+5y ; 20 ; 2x+5y ; x(2x+5y-20)=0 ; 2x+5y \le 20
y=4x-9
  right: 4x-9 ; 4x-y=9 ; 4x-9=y ; x=\frac{y+9}{4} ; f(x)=4x-9
  wrong: x=4y-9 ; y=y ; z=4x-9
x=5
  right: 5 ; x = 5.0 ; 5=x ; x = \frac{10}{2} = 5
  wrong: y=5 ; 2x+3=13 ; x=5 \text{ or } x=6 ; 5=5=6
52_8
  right: 52_{8} ; 52₈ ; 52 ; (52)_8 ; 52 \text{ base } 8
  wrong: 52_9 ; 42 ; 528 ; 53_8
\text{4:30 p.m.}
  right: 4:30 \text{ PM} ; 4:30pm ; 16:30 ; 4:30 ; 04:30\,\text{p.m.} ; 4{:}30 \text{ pm}
  wrong: 4:30 \text{ a.m.} ; 2:15 ; 4:03 pm ; 430
3:4
  right: 3 : 4 ; \frac34 ; 6:8
  wrong: 4:3
\text{(C)}
  right: C ; (C) ; \textbf{(C)} ; \text{C} ; c ; C) ; \textbf{(C) } 12 ; \text{Option C}
  wrong: B ; (C) \text{ or } (D) ; C, D ; (C) (D) ; CD ; \text{not } C
\text{east}
  right: East ; \textbf{EAST} ; \text{east.}
  wrong: seat ; \text{west} ; \text{east or west} ; \text{not east} ; \text{north east}
\text{no}
  right: No
  wrong: on ; \text{yes}
"""
BLOCKS = [block.splitlines() for block in re.split(r"\n(?=\S)", VARIANTS.strip())]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block[0])
def test_ways_to_write_an_answer(block):
    reference, *lines = block
    expected = {reference: 1}
    for line in lines:
        label, answers = line.strip().split(": ", 1)
        expected |= dict.fromkeys(answers.split(" ; "), {"right": 1, "wrong": 0}[label])
    assert {answer: verify_math(rf"\boxed{{{answer}}}", reference).score for answer in expected} == expected
