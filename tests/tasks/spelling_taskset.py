"""A taskset for verifiers 0.4, with a tool server. Run as a program, it is that server."""

import verifiers.v1 as vf

__all__ = ["Spelling"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def reverse(self, text: str) -> str:
        """Reverse a text."""
        return text[::-1]


class Data(vf.TaskData):
    answer: str


class Word(vf.Task[Data]):
    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        if trace.last_reply == "outage":
            raise OSError("the judge is down")
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.25)
    async def short(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply) < 4)


class Config(vf.TasksetConfig):
    words: tuple[str, ...] = ("abc", "hello")
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class Spelling(vf.Taskset[Word, Config]):
    def load(self):
        for word in self.config.words:
            yield Word(Data(prompt=f"Spell {word} backwards.", answer=word[::-1]), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Tools(config.tools)]


if __name__ == "__main__":
    Tools.run()
