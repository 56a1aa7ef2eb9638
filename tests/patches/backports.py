from rigs.rewriting import edit, replace, rewritten

__all__ = ["edit", "replace", "rewritten"]
