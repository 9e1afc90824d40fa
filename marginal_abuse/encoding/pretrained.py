# SHIM
from marginal_abuse.encoding.encoder import (
    SCRATCH,  # SHIM  # noqa: F401
    length_limit,  # SHIM  # noqa: F401
    load_pretrained,  # SHIM  # noqa: F401
    make_scratch,  # SHIM  # noqa: F401
    quiet_transformers,  # SHIM  # noqa: F401
)
