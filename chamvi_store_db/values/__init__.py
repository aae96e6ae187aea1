"""The codec for JSON values. What it accepts comes back exactly, and stored data never selects a class."""

from chamvi_store_db.values.codec import Text, decode, decode_optional, dump
from chamvi_store_db.values.walk import TOO_LARGE, encode, encode_bytes, encode_optional

__all__ = [
    "TOO_LARGE",
    "Text",
    "decode",
    "decode_optional",
    "dump",
    "encode",
    "encode_bytes",
    "encode_optional",
]
