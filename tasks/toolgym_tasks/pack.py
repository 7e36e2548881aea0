"""Registers the built-in tasks by name, so that none is imported before it is made."""

import toolgym

toolgym.register("toolgym/Math-v0", "toolgym_tasks.math.env:MathEnv")
toolgym.register("toolgym/Calculator-v0", "toolgym_tasks.math.calculator_env:CalculatorEnv")
toolgym.register("toolgym/GSM8K-v0", "toolgym_tasks.math.benchmarks:GSM8KEnv")
toolgym.register("toolgym/MATH500-v0", "toolgym_tasks.math.benchmarks:MATH500Env")
toolgym.register("toolgym/AIME-v0", "toolgym_tasks.math.benchmarks:AIMEEnv")
