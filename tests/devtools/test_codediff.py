"""The comparison of generated code shows real changes, and nothing else."""

import shutil

import pytest

from devtools.codediff.__main__ import main
from devtools.codediff.listing import llvm_listing, wgsl_listing, without_labels
from devtools.codediff.versions import Version
from tests.support.resources import ROOT, tool_path

KERNEL = """define hidden i64 @{name}(i64 %{x}) #0 {{
{block}:
%sum = add i64 %{x}, {step}
br label %{block}
}}
"""
CALLER = "define hidden i64 @run() #1 {{\nstart:\n%y = call i64 @{name}(i64 1)\nret i64 %y\n}}\n"


def listed(name="conv.0", x="v0", block="b1", step=1, target="avx2", is_split=False):
    kernel, caller = KERNEL.format(name=name, x=x, block=block, step=step), CALLER.format(name=name)
    declared = f"declare hidden i64 @{name}(i64 %{x})\n{caller}"
    modules = [declared, kernel] if is_split else [kernel + caller]
    return without_labels("\n".join(llvm_listing([(text, target) for text in modules])))


def test_names_and_batches_do_not_count():
    assert listed() == listed(name="gemm.7", x="rows", block="loop", is_split=True)
    first, second = (wgsl_listing(f"// {n}\nlet v{n} = v3 + 1;") for n in (1, 2))
    assert without_labels(first) == without_labels(second) == "let v0 = v1 + 1;"


@pytest.mark.parametrize("change", [{"step": 2}, {"target": "avx512"}])
def test_an_operand_and_the_target_count(change):
    assert listed() != listed(**change)


@pytest.fixture
def compare(tmp_path, capsys):
    """Compares this tree with a copy that has `code` at the end of `ulna/__init__.py`."""
    tool_path("diff")

    def compare(code, *cases):
        package = tmp_path / "copy" / "src" / "ulna"
        shutil.copytree(ROOT / "src" / "ulna", package, dirs_exist_ok=True)
        with (package / "__init__.py").open("a") as file:
            file.write(code)
        options = [f"--only={case}" for case in cases] + ["--quick", "--lines=0"]
        status = main([str(ROOT), str(tmp_path / "copy"), f"--cache={tmp_path}", *options])
        return status, capsys.readouterr().out

    return compare


def test_two_processes_generate_the_same_code_and_the_cache_is_used(compare, monkeypatch):
    cases = "gemm_int8:neon-i8mm:dynamic-threads", "gemm_int8:gpu:default", "loops:*vnni:default"
    assert compare("# A comment.", *cases) == (0, "3 cases compared: 0 differ, 0 fail\n")
    monkeypatch.delattr(Version, "record")
    assert compare("# A comment.", *cases)[0] == 0


def test_changed_code_and_constants_are_shown(compare):
    code = """
_load = load
def load(source, **options):
    import onnx
    model = onnx.load_from_string(source)
    model.graph.node[2].op_type = "Sigmoid"
    model.graph.initializer[0].raw_data = bytes(4) + model.graph.initializer[0].raw_data[4:]
    return _load(model.SerializeToString(), **options)
"""
    status, text = compare(f"from ulna.api import load\n{code}", "gemm_float:[ag][vp]*:default")
    _, cpu, gpu = text.split("=== gemm_float:")
    assert status == 1
    assert text.endswith("2 cases compared: 2 differ, 0 fail\n")
    assert "\n+constants: " in cpu and "\n+define " in cpu
    assert "\n+constants: " in gpu and " let v" in gpu


def test_a_backend_that_fails_is_not_hidden_by_the_fallback(compare):
    code = "from ulna.backends.cpu import CpuBackend\nCpuBackend.compile = lambda *_: 1 / 0"
    status, text = compare(code, "attention:avx512-vnni:default")
    assert status == 1
    assert "fails: ZeroDivisionError" in text


def test_an_unknown_commit_is_named(tmp_path):
    tool_path("git")
    with pytest.raises(SystemExit, match="'no-such-commit' is neither a commit nor a folder"):
        main(["no-such-commit", "--quick", f"--cache={tmp_path}"])
