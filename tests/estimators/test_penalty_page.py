"""The example in docs/penalty.md runs, and shows what the page says."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "penalty.md"


def test_the_penalty_holds_the_old_outputs_and_the_new_task_is_learned(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec(compile(code, str(PAGE), "exec"), {"__name__": "__main__"})
    printed = re.findall(r"(.+): FSD ([\d.]+), new task (\d+)%", capsys.readouterr().out)
    results = {name: (float(fsd), int(accuracy)) for name, fsd, accuracy in printed}
    assert results["penalty"][0] < results["no penalty"][0] / 10
    assert results["penalty"][1] >= 85
