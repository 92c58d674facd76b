"""A problem as the command's options describe it."""

import dataclasses

PLAIN_WINDOWS = {"stride": "1", "padding": "0", "dilation": "1", "groups": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    name: str = ""
    m: int | None = None
    n: int | None = None
    k: int | None = None
    batch: int = 1
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    out_dtype: str | None = None
    layout: str = "nk"
    scales: str | None = None
    bias: bool = False
    epilogue: str | None = None
    precision: str = "default"
    scale_dtype: str | None = None
    zero_points: str | None = None
    experts: int | None = None
    top_k: int | None = None
    combine: bool = False
    images: int | None = None
    image_size: str | None = None  # sides, such as 56x56
    in_channels: int | None = None
    out_channels: int | None = None
    kernel_size: str | None = None
    stride: str | None = None
    padding: str | None = None
    dilation: str | None = None
    groups: int | None = None
    memory_format: str | None = None

    @property
    def is_conv(self) -> bool:
        return self.image_size is not None

    @property
    def size_names(self) -> tuple[str, str, str]:
        return ("images", "in_channels", "out_channels") if self.is_conv else ("m", "n", "k")

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self, name) for name in self.size_names)

    def __str__(self) -> str:
        form = "conv {}x{}x{pixels} to {}" if self.is_conv else "{}x{}x{}"
        words = [self.name, form.format(*self.sizes, pixels=self.image_size), self.dtype]
        said = "name", "dtype", "image_size", *self.size_names
        for name, value in vars(self).items():
            if name not in said and value not in (getattr(Case, name), PLAIN_WINDOWS.get(name)):
                bare = {"bias": name, "combine": name, "epilogue": value, "memory_format": value}
                words.append(bare.get(name, f"{name}={value}"))
        return " ".join(words).strip()
