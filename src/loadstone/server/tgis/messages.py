"""The service's messages as tables, from which their classes are built, so that no generated code is needed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

Message = Any
"""Its fields are known only at run time."""

# Each field is "number name type". A ? after the type tells unset from zero, and [] makes a list.
# The wire carries no names of types, so those that TGIS nests are flat here.
_MESSAGES = {
    "BatchedGenerationRequest": "1 model_id string, 2 prefix_id string?, 3 requests GenerationRequest[], "
    "10 params Parameters",
    "SingleGenerationRequest": "1 model_id string, 2 prefix_id string?, 3 request GenerationRequest, "
    "10 params Parameters",
    "GenerationRequest": "2 text string",
    "Parameters": "1 method DecodingMethod, 2 sampling SamplingParameters, 3 stopping StoppingCriteria, "
    "4 response ResponseOptions, 5 decoding DecodingParameters, 6 truncate_input_tokens uint32",
    "SamplingParameters": "1 temperature float, 2 top_k uint32, 3 top_p float, 4 typical_p float, 5 seed uint64?",
    "StoppingCriteria": "1 max_new_tokens uint32, 2 min_new_tokens uint32, 3 time_limit_millis uint32, "
    "4 stop_sequences string[], 5 include_stop_sequence bool?",
    "ResponseOptions": "1 input_text bool, 2 generated_tokens bool, 3 input_tokens bool, 4 token_logprobs bool, "
    "5 token_ranks bool, 6 top_n_tokens uint32",
    "DecodingParameters": "1 repetition_penalty float, 2 length_penalty LengthPenalty",
    "LengthPenalty": "1 start_index uint32, 2 decay_factor float",
    "BatchedGenerationResponse": "1 responses GenerationResponse[]",
    "GenerationResponse": "2 generated_token_count uint32, 4 text string, 6 input_token_count uint32, "
    "7 stop_reason StopReason, 8 tokens TokenInfo[], 9 input_tokens TokenInfo[], 10 seed uint64, "
    "11 stop_sequence string",
    "TokenInfo": "2 text string, 3 logprob float, 4 rank uint32, 5 top_tokens TopToken[]",
    "TopToken": "2 text string, 3 logprob float",
    "BatchedTokenizeRequest": "1 model_id string, 2 requests TokenizeRequest[], 3 return_tokens bool, "
    "4 return_offsets bool, 5 truncate_input_tokens uint32",
    "TokenizeRequest": "1 text string",
    "BatchedTokenizeResponse": "1 responses TokenizeResponse[]",
    "TokenizeResponse": "1 token_count uint32, 2 tokens string[], 3 offsets Offset[]",
    "Offset": "1 start uint32, 2 end uint32",
    "ModelInfoRequest": "1 model_id string",
    "ModelInfoResponse": "1 model_kind ModelKind, 2 max_sequence_length uint32, 3 max_new_tokens uint32",
    # Of gRPC's standard health service.
    "HealthCheckRequest": "1 service string",
    "HealthCheckResponse": "1 status ServingStatus",
}
# Numbered from 0.
ENUMS = {
    "DecodingMethod": "GREEDY SAMPLE",
    "ModelKind": "DECODER_ONLY ENCODER_DECODER",
    "StopReason": "NOT_FINISHED MAX_TOKENS EOS_TOKEN CANCELLED TIME_LIMIT STOP_SEQUENCE TOKEN_LIMIT ERROR",
    "ServingStatus": "UNKNOWN SERVING NOT_SERVING",
}


def _classes(messages: Mapping[str, str], enums: Mapping[str, str]) -> dict[str, type[Message]]:
    file = FileDescriptorProto(name="generation.proto", syntax="proto3")
    for name, values in enums.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields.split(", "):
            _add_field(message, *field.split())
    # A pool of our own, since a client in this process may have registered the same names.
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(each) for name, each in built.message_types_by_name.items()}


def _add_field(message: DescriptorProto, number: str, name: str, kind: str) -> None:
    field, bare = message.field.add(name=name, number=int(number)), kind.rstrip("?[]")
    field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
    if bare.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{bare.upper()}")
    else:
        field.type, field.type_name = field.TYPE_ENUM if bare in ENUMS else field.TYPE_MESSAGE, f".{bare}"
    if kind.endswith("?"):  # proto3 spells this as a oneof with a single member.
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{name}")


CLASSES = _classes(_MESSAGES, ENUMS)
