"""Drop-in modules: a program changes only the module name in its imports."""
