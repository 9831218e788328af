"""A gRPC client, built by protoc from tgis.proto."""

import functools
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

from tests.server.continuations import STORY
from tests.server.harness import PATIENCE

PROTO = Path(__file__).with_name("tgis.proto")
DIRECT = [("grpc.enable_http_proxy", 0)]


@functools.cache
def compiled(proto):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        assert protoc.main(["protoc", f"-I{proto.parent}", f"-o{output}", proto.name]) == 0
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


class Client:
    def __init__(self, channel, metadata=()):
        self.channel, self.metadata = channel, metadata

    def call(self, name, **fields):
        method = compiled(PROTO).services_by_name["GenerationService"].methods_by_name[name]
        takes, gives = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        stub = kind(f"/{method.containing_service.full_name}/{name}", takes.SerializeToString, gives.FromString)
        return stub(takes(**fields), metadata=self.metadata, timeout=PATIENCE)

    def batch(self, texts, prefix_id=None, **params):
        requests = [{"text": text} for text in texts]
        return self.call("Generate", model_id="any", prefix_id=prefix_id, requests=requests, params=params).responses

    def generate(self, text=STORY, **params):
        (response,) = self.batch([text], **params)
        return response

    def stream(self, text=STORY, **params):
        return self.call("GenerateStream", request={"text": text}, params=params)


def reason(response):
    return response.DESCRIPTOR.fields_by_name["stop_reason"].enum_type.values_by_number[response.stop_reason].name
