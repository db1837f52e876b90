"""What `accelerate` did."""

from dataclasses import dataclass, field


@dataclass
class Report:
    """Layers by their names in `named_modules()`."""

    swapped: dict[str, str] = field(default_factory=dict)  # to their kinds
    left: dict[str, str] = field(default_factory=dict)  # look-alikes, to the reasons

    def __str__(self) -> str:
        if not self.swapped and not self.left:
            return "gazeops.accelerate found no layer that it knows"
        lines = [f"gazeops.accelerate swapped {len(self.swapped)} and left {len(self.left)}"]
        for verb, layers in (("swapped", self.swapped), ("left", self.left)):
            for text in dict.fromkeys(layers.values()):
                names = [name or "the model" for name in layers if layers[name] == text]
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                lines.append(f"  {verb} {', '.join(names[:3])}{more}: {text}")
        return "\n".join(lines)
