"""The built-in plugins, a file a family. They import only `picker.api`."""
