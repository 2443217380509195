"""import-linter checks the layers, and leaves out imports that are only for types. This checks every import."""

import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("raykernels", cache_dir=None)
    # These two packages offer their modules' names on first use, and those modules read the package's own.
    modules = graph.modules - {"raykernels", "raykernels.kuberay"}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)
