"""How real data becomes a model's integers, and how its outputs become real again, as frozen data.

`whole.py` has the `Encoding` of a model. It is made of the classes in `ports.py`, whose steps are in `layout.py` and
`host_calls.py`. `stored.py` has the stored form of all of them. Shapes and axes leave out the batch axis.
"""

from bittrue.graph.encoding.host_calls import HostCall
from bittrue.graph.encoding.layout import Move, Pad, Pick, Reshape, Strided, Transpose
from bittrue.graph.encoding.ports import InputEncoding, Numbers, OutputDecoding, Sensor
from bittrue.graph.encoding.whole import Encoding

__all__ = [
    "Encoding",
    "HostCall",
    "InputEncoding",
    "Move",
    "Numbers",
    "OutputDecoding",
    "Pad",
    "Pick",
    "Reshape",
    "Sensor",
    "Strided",
    "Transpose",
]
