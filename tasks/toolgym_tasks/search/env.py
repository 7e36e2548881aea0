"""The env of every search task."""

import functools
import logging
from typing import Any

from toolgym import InputError, Task, Turn, Verdict
from toolgym.arguments import Count, Flag, checked
from toolgym.chat.calls import ToolCall
from toolgym.chat.markup import inert, last_tag
from toolgym.chat.messages import Message, well_formed
from toolgym.data.fields import Columns, first_readable, own_prompt
from toolgym.data.load import Data, Table
from toolgym.data.sources import Row, Rows
from toolgym.errors import require_choice
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.python_tool import PythonToolEnv
from toolgym_tasks.search.answers import (
    can_be_right,
    exact_match,
    f1,
    squad_exact_match,
    squad_f1,
    verify_answer,
)
from toolgym_tasks.search.corpus import Corpus, of_questions
from toolgym_tasks.search.dense import DEFAULT_ENCODER
from toolgym_tasks.search.layouts import Passage, one_question_a_row, references
from toolgym_tasks.search.retrievers import EMBEDDED, Retriever, require_retriever, retrieve, shared_retriever
from toolgym_tasks.search.world import LEVELS, make_problem, world_of

logger = logging.getLogger(__name__)

INSTRUCTION = "Search, then put a short answer in <answer></answer>."
MAX_QUERY_CHARACTERS = 1000
MAX_TOP_K = 100
_MEASURES = {"exact": exact_match, "f1": f1, "squad_exact": squad_exact_match, "squad_f1": squad_f1}
_EXAMPLE_NAME, _EXAMPLE_ANSWER = "Quexby", "Olwen Yarrick"


def _tagged_answer(task: Task) -> str:
    return f"<answer>{max(task['answer'], key=can_be_right)}</answer>"


class SearchEnv(PythonToolEnv):
    """Questions about an invented world in four levels, or your own rows of `question` and `answer`.

    Args:
        corpus: Rows of `text` and an optional `title`. By default, the passages in the questions' `context`.
        corpus_columns: Maps the corpus's column names, as `columns` does for the questions.
        level: 1 to 4, for generated questions: how many passages lead to the answer. By default, all levels.
        retriever: "bm25", "dense", the address of a Search-R1 server, or a function `(query, count)`.
        encoder: The dense retriever's sentence-transformers model.
        top_k: How many passages a search shows.
        reward: "exact" or "f1"; or "squad_exact" or "squad_f1", which normalise as published scores do.
        example: Open with a worked example, which small models need. By default, for generated questions.
    """

    needs_tools = True

    @checked
    def __init__(
        self,
        data: Data | None = None,
        *,
        corpus: Table | None = None,
        corpus_columns: Columns | None = None,
        level: int | None = None,
        retriever: str | Retriever = "bm25",
        encoder: str = DEFAULT_ENCODER,
        top_k: Count = 3,
        reward: str = "exact",
        example: Flag | None = None,
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        require_retriever(retriever)
        self._measure = _MEASURES[require_choice("reward", reward, _MEASURES)]
        if top_k > MAX_TOP_K:
            raise InputError(f"top_k must be at most {MAX_TOP_K}, not {top_k}")
        self._top_k = top_k
        self._example = data is None if example is None else example
        self._instruction = instruction
        defaults: dict[str, Any] = {
            "verifier": self._verify,
            "solution": _tagged_answer,
            "max_tool_output": 100_000,
        }
        tools = [self.search, *kwargs.pop("tools", ())]
        super().__init__(
            generated_unless(data, level, LEVELS, make_problem), tools=tools, **defaults | kwargs
        )
        searched = None
        if retriever in EMBEDDED:
            own = world_of(self.split).corpus if data is None else self._tasks
            searched = _choose_corpus(corpus, corpus_columns, own, data is None)
        elif corpus is not None:
            raise InputError("corpus applies only to the retrievers bm25 and dense")
        self._source = retriever, searched, encoder
        self._retriever  # noqa: B018  opens it, so that a bad corpus fails here

    @classmethod
    def read_row(cls, row: Task) -> Row:
        answers = references(row)
        if not any(map(can_be_right, answers)):
            logger.warning(
                "%s: its answer has no letter or digit, so no reply can earn a reward.", row.origin
            )
        return {**row, "question": row.text("question"), "answer": answers}

    def begin(self, task: Task) -> str | list[Message]:
        asked = {"role": "user", "content": self._asked(task["question"])}
        return own_prompt(task) or [*(self._worked_example() if self._example else ()), asked]

    def search(self, query: str) -> str:
        """Search for passages."""
        query = well_formed(query[:MAX_QUERY_CHARACTERS]).strip()
        return _shown(retrieve(self._retriever, query, self._top_k) if query else [])

    def respond(self, response: str) -> Turn:
        """Also answer a <search> tag, which Search-R1's prompts ask for in place of a tool call."""
        if (
            own_prompt(self.task)
            and last_tag(response, "answer") is None
            and (query := last_tag(response, "search"))
        ):
            return Turn(f"<information>{self.search(query)}</information>")
        return super().respond(response)

    def close(self) -> None:
        super().close()
        vars(self).pop("_retriever", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_retriever"}

    @functools.cached_property
    def _retriever(self) -> Retriever:
        return shared_retriever(*self._source)

    def _arrange(self, rows: Rows) -> Rows:
        return rows.derive(one_question_a_row)

    def _verify(self, response: str, task: Task) -> Verdict:
        return verify_answer(response, task["answer"], self._measure)

    def _asked(self, question: str) -> str:
        return f"{question} {self._instruction}".strip()

    def _worked_example(self) -> list[Message]:
        call = ToolCall("search", {"query": _EXAMPLE_NAME}).to_openai("example01")
        found = Passage(
            _EXAMPLE_NAME, f"{_EXAMPLE_NAME} is a castle. The owner of {_EXAMPLE_NAME} is {_EXAMPLE_ANSWER}."
        )
        return [
            {"role": "user", "content": self._asked(f"Who is the owner of {_EXAMPLE_NAME}?")},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": _shown([found])},
            {"role": "assistant", "content": f"<answer>{_EXAMPLE_ANSWER}</answer>"},
        ]


class HotpotQAEnv(SearchEnv):
    """Two-hop questions about Wikipedia (Yang et al., 2018). The corpus is the passages of all rows."""

    def __init__(self, data: Data = "hotpotqa/hotpot_qa:distractor", **kwargs: Any) -> None:
        super().__init__(data, **kwargs)


def _choose_corpus(corpus: Table | None, columns: Columns | None, own: object, is_generated: bool) -> Corpus:
    if corpus is not None:
        if is_generated:
            raise InputError("generated questions are about their own corpus; give data= as well as corpus=")
        return Corpus.of(corpus, columns)
    if not (isinstance(own, Rows) and (is_generated or "context" in first_readable(own))):
        raise InputError("these questions come with no 'context', so give corpus=, or a server as retriever=")
    return own.derive(of_questions)


def _shown(found: list[Passage]) -> str:
    texts = (
        f"[{number}] {title}\n{text}" if title else f"[{number}] {text}"
        for number, (title, text) in enumerate(found, 1)
    )
    return inert("\n\n".join(texts)) or "No passage matches."
