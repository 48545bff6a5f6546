"""Turn the standard DeformConv, and other projects' nodes, into deformkit's nodes or standard ones."""

from deformkit.passes.importing.table import foreign_nodes, import_nodes

__all__ = ["foreign_nodes", "import_nodes"]
