"""The project's words. Standard library only, because the worker uses them too."""
