import re
from pathlib import Path

import transformer_spec
from transformer_spec.requirements import requirements
from transformer_spec.variants import VARIANTS

TEXT = "\n".join(
    path.read_text("utf-8") for path in Path(transformer_spec.__file__).parent.glob("chapters/*.md")
)


def test_every_heading_is_a_requirement_with_its_own_id():
    assert sorted(re.findall(r"^### (\S+)", TEXT, re.M)) == sorted(requirements())
    assert all(requirement.text for requirement in requirements().values())


def test_the_chapters_name_every_variant_and_no_other():
    lists = " ".join(re.findall(r"^Variants?: .*", TEXT, re.M))
    assert set(re.findall(r"`(\w+)`", lists)) == set(VARIANTS)
