"""`pd` stands for pandas, which takes long to import and so is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

__all__ = ["pd"]


class _LazyPandas:
    def __getattr__(self, name: str) -> Any:
        import pandas

        return getattr(pandas, name)


if TYPE_CHECKING:
    import pandas as pd
else:
    pd = _LazyPandas()
