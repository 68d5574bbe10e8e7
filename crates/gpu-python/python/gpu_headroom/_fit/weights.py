"""Checkpoints are loaded, downloaded and saved as shapes alone."""

import json
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import files, private, tensors
from .patches import Function, around, nothing, on_import

_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class _Slice:
    def __init__(self, file: "_Safetensors", name: str) -> None:
        self._file, self._name = file, name

    def get_shape(self) -> list[int]:
        return list(self._file.entries[self._name]["shape"])

    def get_dtype(self) -> str:
        return str(self._file.entries[self._name]["dtype"])

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file.on_host(self._name)[index].to(self._file.device)


class _Safetensors:
    """`safe_open` that reads the header, and of the tensors only indices and masks."""

    def __init__(self, path: Any, device: Any) -> None:
        self.path, self.device = path, device
        with open(path, "rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            if length > os.fstat(file.fileno()).st_size:
                raise ValueError(f"{path} is not a safetensors file")
            self.entries: dict[str, Any] = json.loads(file.read(length))
        self._start = _LENGTH.size + length
        self._metadata = self.entries.pop("__metadata__", None)

    def __enter__(self) -> "_Safetensors":
        return self

    __exit__ = nothing

    def metadata(self) -> Any:
        return self._metadata

    def keys(self) -> list[str]:
        return sorted(self.entries)

    def offset_keys(self) -> list[str]:
        return sorted(self.entries, key=lambda name: self.entries[name]["data_offsets"])

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.on_host(name).to(self.device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def on_host(self, name: str) -> torch.Tensor:
        entry = self.entries[name]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="cpu")
        if _holds_weights(tensor) or not tensor.numel():
            tensors.forget(tensor)
            return tensor
        start, end = entry["data_offsets"]
        with open(self.path, "rb") as file:
            file.seek(self._start + start)
            data = bytearray(file.read(end - start))
        return torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape)


def _holds_weights(tensor: torch.Tensor) -> bool:
    is_quantized = tensor.dtype in (torch.int8, torch.uint8) and tensors.is_large(tensor)
    return tensors.is_float(tensor.dtype) or is_quantized


def _save_safetensors(
    named: Mapping[str, torch.Tensor], filename: Any, metadata: Any = None
) -> None:
    """Leaves holes where the weights would be."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in named.items():
        start, end = end, end + tensor.nbytes
        shape, offsets = list(tensor.shape), [start, end]
        entries[name] = {"dtype": codes[tensor.dtype], "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    with open(filename, "wb") as file:
        file.write(_LENGTH.pack(len(header)) + header)
        for tensor in named.values():
            if _holds_weights(tensor):
                file.seek(tensor.nbytes, os.SEEK_CUR)
            else:
                file.write(tensor.cpu().numpy().tobytes())
        file.truncate()


def _load(load: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, (str, os.PathLike)):
        f = os.fspath(files.for_reading(f))
        kwargs["mmap"] = zipfile.is_zipfile(f)
    loaded = load(f, *args, **kwargs)
    for tensor in _tensors_within(loaded):
        if tensor.layout == torch.strided and _holds_weights(tensor) and tensors.is_large(tensor):
            tensors.forget(private.local_part(tensor))
    return loaded


def _save(save: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    save(obj, files.for_writing(f), *args, **kwargs)


def _tensors_within(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_within(item)


def install() -> None:
    around(torch, "load")(_load)
    around(torch, "save")(_save)
    private.leave_holes_in_archives(tensors.is_hollow)

    @on_import("safetensors")
    def _reader(module: Any) -> None:
        @around(module, "safe_open")
        def _(
            real: Function, filename: Any, framework: str, device: Any = "cpu", **rest: Any
        ) -> Any:
            if framework in ("pt", "torch", "pytorch"):
                return _Safetensors(filename, device)
            return real(files.for_reading(filename), framework, device, **rest)

    @on_import("safetensors.torch")
    def _writer(module: Any) -> None:
        module.save_file = lambda tensors, *args, **kwargs: _save_safetensors(
            tensors, *args, **kwargs
        )

    @on_import("huggingface_hub.file_download")
    def _downloads(module: Any) -> None:
        @around(module, "_download_to_tmp_and_move")
        def _(download: Function, **request: Any) -> None:
            target, size = request["destination_path"], request["expected_size"]
            if not request["filename"].endswith(".safetensors") or not size or target.exists():
                download(**request)
                return
            url, headers = request["url_to_download"], request["headers"]
            with module.http_stream_backoff("GET", url, headers=headers) as response:
                module.hf_raise_for_status(response)
                header = _read_header(response.iter_bytes())
            with open(target, "wb") as file:
                file.write(header)
                file.truncate(size)


def _read_header(chunks: Iterator[bytes]) -> bytes:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _LENGTH.size and len(head) >= _LENGTH.size + _LENGTH.unpack_from(head)[0]:
            break
    return head
