"""The codec of each method's policy."""

from idkrun.stages.serialization.any_order_codecs import ANY_ORDER_CODEC
from idkrun.stages.serialization.codecs import Codec
from idkrun.stages.serialization.lookahead_codecs import LOOKAHEAD_CODEC, THRESHOLD_CODEC
from idkrun.stages.serialization.paper_codecs import CENTRALIZED_CODEC, GLOBAL_CODEC, MYOPIC_CODEC, UTILITY_CODEC

# Indexed by order and then by method name, like `methods.METHODS_BY_ORDER`.
POLICY_CODECS_BY_ORDER: dict[str, dict[str, Codec]] = {
    "fixed": {
        "global": GLOBAL_CODEC,
        "myopic": MYOPIC_CODEC,
        "utility": UTILITY_CODEC,
        "centralized": CENTRALIZED_CODEC,
        "lookahead": LOOKAHEAD_CODEC,
        "threshold": THRESHOLD_CODEC,
    },
    "any": {"lookahead": ANY_ORDER_CODEC},
}
