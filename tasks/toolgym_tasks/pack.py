"""Registers the built-in tasks by name, so that none is imported before it is made."""

import toolgym

toolgym.register("toolgym/Math-v0", "toolgym_tasks.math.env:MathEnv")
toolgym.register("toolgym/Calculator-v0", "toolgym_tasks.math.calculator_env:CalculatorEnv")
toolgym.register("toolgym/GSM8K-v0", "toolgym_tasks.math.benchmarks:GSM8KEnv")
toolgym.register("toolgym/MATH500-v0", "toolgym_tasks.math.benchmarks:MATH500Env")
toolgym.register("toolgym/AIME-v0", "toolgym_tasks.math.benchmarks:AIMEEnv")
toolgym.register("toolgym/Code-v0", "toolgym_tasks.code.env:CodeEnv")
toolgym.register("toolgym/HumanEval-v0", "toolgym_tasks.code.benchmarks:HumanEvalEnv")
toolgym.register("toolgym/MBPP-v0", "toolgym_tasks.code.benchmarks:MBPPEnv")
toolgym.register("toolgym/APPS-v0", "toolgym_tasks.code.apps:APPSEnv")
toolgym.register("toolgym/Terminal-v0", "toolgym_tasks.terminal.env:TerminalEnv")
toolgym.register("toolgym/SQL-v0", "toolgym_tasks.sql.env:SQLEnv")
toolgym.register("toolgym/Spider-v0", "toolgym_tasks.sql.env:SpiderEnv")
toolgym.register("toolgym/Search-v0", "toolgym_tasks.search.env:SearchEnv")
toolgym.register("toolgym/HotpotQA-v0", "toolgym_tasks.search.env:HotpotQAEnv")
