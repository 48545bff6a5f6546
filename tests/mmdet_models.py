"""mmdet's published configs, shrunk."""

from upstream import installed

_SMALLER = {
    "num_classes": 5,
    "num_queries": 12,
    "num_layers": 1,
    "num_blocks": 1,
    "stacked_convs": 1,
    "num_convs": 1,
    "feedforward_channels": 32,
    "fc_out_channels": 32,
    "nms_pre": 40,
    "max_per_img": 10,
}


def _shrink(node, width):
    for name, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        if isinstance(value, (dict, list)):
            _shrink(value, width)
        elif name in _SMALLER:
            node[name] = min(value, _SMALLER[name])
        elif str(name).endswith("channels") and value == 256:
            node[name] = width
    if isinstance(node, dict) and node.get("type") == "ResNet":
        node.update(depth=50, base_channels=4, stem_channels=4)
    if isinstance(node, dict) and node.get("type") in ("FPN", "ChannelMapper"):
        node["in_channels"] = [channels // 16 for channels in node["in_channels"]]


def small_config(name, folder, changes=None):
    """Writes the config into `folder`. `changes` has dotted keys below `model`."""
    mmdet, mmengine = installed("mmdet"), installed("mmengine")
    model = mmengine.Config.fromfile(f"{mmdet.__path__[0]}/.mim/configs/{name}").model.to_dict()
    _shrink(model, 256 if "encoder" in model else 64)
    cfg = mmengine.Config({"model": model})
    cfg.merge_from_dict({f"model.{key}": value for key, value in (changes or {}).items()})
    path = folder / "config.py"
    path.write_text(f"model = {cfg.model.to_dict()!r}\n")
    return path
