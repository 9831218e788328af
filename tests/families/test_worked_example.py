from pathlib import Path

from loadstone import LLM
from loadstone.families import olmo2, registry
from tests import tiny


def test_the_family_in_the_docs_is_the_one_that_runs_and_needs_only_the_steps_shown(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text(), {"Family": registry.Family}
    source = page.partition("```python\n")[2].partition("```")[0]
    assert source == Path(olmo2.__file__).read_text()
    exec(source, names)
    monkeypatch.setattr(registry, "FAMILIES", [eval(page.partition("Add `")[2].partition("`")[0], names)])
    net = tiny.network("olmo2")
    assert tiny.worst_error(LLM(tiny.save_folder(net, tmp_path)), net) < 0.01
