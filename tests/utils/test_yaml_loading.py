import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.utils.yaml_loading import MAX_YAML_BYTES, load_yaml, read_yaml_file

# Without an alphabet, Hypothesis first spends many seconds indexing all of Unicode.
TEXT = st.text("aé猫 0.e-:#&*!'\"\n\t\\[]{}")


def build_nested_aliases(template):
    """Under 900 bytes that expand to 9**12 nodes. `template` wraps a list of aliases."""
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, 13):
        lines.append(f"a{level}: &a{level} " + template % ",".join([f"*a{level - 1}"] * 9))
    return "\n".join(lines)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | TEXT,
        lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    )
)
def test_load_yaml_inverts_safe_dump(document):
    repeated = [document, document]  # safe_dump writes the second as an alias.
    assert load_yaml(yaml.safe_dump(repeated)) == repeated


def test_load_yaml_resolves_merge_keys():
    document = load_yaml("a: &shared {x: 1, y: 2}\nb: {<<: *shared, y: 3}")
    assert document == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


def test_load_yaml_keeps_strings_with_base_loader():
    assert load_yaml("names: [no, 007]", yaml.BaseLoader) == {"names": ["no", "007"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (build_nested_aliases("[%s]"), "aliases expand"),
        (build_nested_aliases("{<<: [%s]}"), "aliases expand"),
        ("a: &a [*a]", "levels deep"),
        ("- " * 5000, "levels deep"),
        ("a: " + "1:" * 1000 + "1", "a number of over"),
        ("a: [", "expected the node content"),
        (b"a: \xff", "invalid start byte"),
    ],
    ids=["lists", "merge_keys", "cycle", "depth", "base_60", "syntax", "encoding"],
)
def test_load_yaml_rejects_invalid_or_unbounded_input(source, message):
    with pytest.raises(ValueError, match=message):
        load_yaml(source)


def test_read_yaml_file_rejects_oversized_file(tmp_path):
    (tmp_path / "large.yaml").write_bytes(b"#" * (MAX_YAML_BYTES + 1))
    with pytest.raises(ValueError, match="larger than 2 MiB"):
        read_yaml_file(tmp_path / "large.yaml")
