import textwrap


def install_plugins(folder, source, entry_points):
    """A third party's distribution, as pip would leave it. Returns the environment that finds it."""
    (module,) = {target.partition(":")[0] for target in entry_points.values()}
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    info = folder / f"{module}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[picker.plugins]", *lines]))
    return {"PYTHONPATH": str(folder)}
