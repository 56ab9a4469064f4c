"""No files of `vlp` import each other in a cycle. Imports inside functions and under `TYPE_CHECKING` count too."""

from graphlib import CycleError, TopologicalSorter

import grimp


def import_cycle(package):
    """Return the modules of one cycle of imports, or an empty list if there is none."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_no_files_import_each_other_in_a_cycle():
    assert import_cycle("vlp") == []


def test_a_cycle_through_a_function_and_a_type_annotation_is_found(tmp_path, monkeypatch):
    package = tmp_path / "circular"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("def late():\n    import circular.second\n")
    (package / "second.py").write_text("import typing\nif typing.TYPE_CHECKING:\n    import circular.first\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(import_cycle("circular")) == {"circular.first", "circular.second"}
