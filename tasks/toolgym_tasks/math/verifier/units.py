"""Separates a value from its unit, and says which units conflict."""

import re

from .notation import TEXT_GAP
from .rationals import parse_rational

Unit = tuple[str, ...]  # canonical words, such as ("kilometer", "per", "hour"); empty for no unit

MAX_UNIT_WORDS = 5

_MEASURES = """
    millimeter mm millimetre; centimeter cm centimetre; meter m metre; kilometer km kilometre;
    inch in inches; foot ft feet; yard yd; mile mi; acre; hectare ha; unit;
    milligram mg; gram g; kilogram kg kilo; ounce oz; pound lb £; ton tonne;
    milliliter ml millilitre; liter l litre; gallon gal; quart qt; pint pt; cup;
    millisecond ms; second s sec; minute min; hour h hr; day; week wk; month mo; year yr;
    dollar ＄ usd; cent ¢; euro € eur; yen ¥; rupee ₹; percent % pct; degree ° deg; radian rad;
    newton n; joule j; kilojoule kj; watt w; kilowatt kw; volt v; kelvin k; hertz hz; pascal pa
"""
_SYNONYMS = {name: names.split()[0] for names in _MEASURES.split(";") for name in names.split()}
_CURRENCIES = ("dollar", "cent", "euro", "pound", "yen", "rupee")
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
# Words that qualify or change a value. Any other word may name what is counted, as in "5 apples".
_NEVER_IN_A_UNIT = re.compile(
    r"or|and|nor|not|no|never|but|if|unless|except|either|else|otherwise|to|than|up|is|isn|at|give"
    r"|least|most|over|under|above|below|max|maximum|minimum|about|around|roughly|nearly|almost|ish"
    r"|approx\w*|maybe|perhaps|possibl[ey]|probably|likely|guess|think|unsure|wrong|incorrect|false"
    r"|plus|minus|grand|bn|mil|negative|factorial|root|sqrt|pi|sin|tan|cot|exp|half|halves|twice|double[ds]?|triple[ds]?"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundreds?|thousands?|\w+illions?"
    r"|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth)s"
)
_CURRENCY_FIRST = re.compile(r"([-+]?)\s*([＄€£¥₹]|USD)\s*(.+)")
_ORDINAL = re.compile(r"(\d+)(?:\^\{?)?\s*(?:st|nd|rd|th)\s*\}?")
_UNIT_QUOTIENT = re.compile(rf"\\frac\{{({TEXT_GAP}[^{{}}\d]+)\}}\{{({TEXT_GAP}[^{{}}]+)\}}$")
_UNIT_START = re.compile(rf"(?<![A-Za-z\\])[A-Za-z]|[%°＄€£¥₹¢]|/(?={TEXT_GAP}[a-z]{{2}}|[a-z]{{4}})")
_UNIT_WORD = r"[A-Za-z]++|[%°＄€£¥₹¢/]|\^(?:[23]|\{[23]\})"
_UNIT_TEXT = re.compile(rf"(?:(?:{_UNIT_WORD})(?:[\s.]|-(?=[a-z]{{3}})|\\cdot)*+){{1,{MAX_UNIT_WORDS}}}")
_ANGLE_FUNCTION = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cu": "^3", "cubed": "^3"}
_ABBREVIATIONS = {
    "mph": "mile per hour",
    "kph": "kilometer per hour",
    "kmh": "kilometer per hour",
    "/": "per",
    "c": "celsius",
    "f": "fahrenheit",
    "cc": "centimeter ^3",
}


def split_unit(text: str) -> tuple[str, Unit]:
    """Split tidied `text` into its value and its unit. A word such as "million" goes into the value."""
    if ordinal := _ORDINAL.fullmatch(text):
        return ordinal[1], ()
    text = _UNIT_QUOTIENT.sub(r"\1/\2", text)
    currency: Unit = ()
    if price := _CURRENCY_FIRST.fullmatch(text):
        text, currency = price[1] + price[3], (_SYNONYMS[price[2].lower()],)
    for start in _UNIT_START.finditer(text, 1):
        value, rest = text[: start.start()], text[start.start() :]
        if not (_UNIT_TEXT.fullmatch(rest) and _may_follow(value, rest)):
            continue
        value, words = value.strip(), re.findall(_UNIT_WORD, rest.replace(r"\cdot", " ").lower())
        while words and words[0] in _SCALES:
            value = _scaled(value, _SCALES[words.pop(0)])
        if any(map(_NEVER_IN_A_UNIT.fullmatch, words)) or words in (["squared"], ["cubed"]):
            break
        unit = _canonical(words)
        return value, unit if unit[:1] == currency else currency + unit
    return text, currency


def units_agree(first: Unit, second: Unit) -> bool:
    """A missing unit agrees with any. One unit may add words to another, but not a further measure.

    Money is the exception: a wage of $15 is also $15 per hour.
    """
    shorter, longer = sorted((first, second), key=len)
    if not shorter or (longer[:2] == (*shorter, "per") and shorter[0] in _CURRENCIES):
        return True
    measures = [[word for word in unit if word in _SYNONYMS or word[0] == "^"] for unit in (first, second)]
    return measures[0] == measures[1] and set(shorter) <= set(longer)


def _may_follow(value: str, rest: str) -> bool:
    """Tell a unit from variables: `5 cm` and `5 apples` have units, but `5x` and `2 ab` have none."""
    word = re.split("[^A-Za-z]", rest)[0]
    if value.rstrip().endswith(("+", "-", "/", "^", "_", r"\cdot")):
        return False
    if not word:
        return not (rest[0] == "°" and _ANGLE_FUNCTION.search(value))
    is_measure = _singular(word.lower()) in _SYNONYMS or (len(word) > 1 and word.lower() in _ABBREVIATIONS)
    if value.rstrip(" ").endswith(TEXT_GAP):
        return len(word) > 1 or word in "mgshlLNJWVK"
    if word == "hr" and "\\pi" in value:  # a cylinder's height and radius
        return False
    if len(word) == 1:
        return word in "mgshL" and value.endswith(" ") and parse_rational(value.strip()) is not None
    return is_measure or word.lower() in _POWERS or (value.endswith(" ") and is_word(word))


def is_word(letters: str) -> bool:
    """Tell a word from a product of variables, which has no vowel or is in alphabetical order."""
    if letters.lower() == "no":
        return True
    is_ordered = list(letters) == sorted(letters)
    return len(letters) >= 3 and not is_ordered and re.search("[aeiou]", letters.lower()) is not None


def _scaled(value: str, scale: int) -> str:
    number = parse_rational(value)
    return rf"({value})\cdot {scale}" if number is None else str(number * scale)


def _singular(word: str) -> str:
    if word in _SYNONYMS or len(word) < 3:
        return word
    return re.sub(r"(?:(?<=x)|(?<=ch|sh|ss))es$|(?<![su])s$", "", re.sub("ies$", "y", word))


def _canonical(words: list[str]) -> Unit:
    unit: list[str] = []
    pending_power: list[str] = []
    for position, word in enumerate(words, 1):
        if word in ("square", "sq", "cubic", "cu") and position < len(words):
            pending_power = [_POWERS[word]]
            continue
        word = _singular(_POWERS.get(word, word).replace("{", "").replace("}", ""))
        unit += [*_ABBREVIATIONS.get(word, _SYNONYMS.get(word, word)).split(), *pending_power]
        pending_power = []
    return tuple(unit)
