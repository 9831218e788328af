"""All that users may rely on is listed in public.txt. To change it on purpose: python -m tests.test_public"""

import dataclasses
import difflib
import importlib
import inspect
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import loadstone
from loadstone.cli import main
from loadstone.cli.programs import distserve, recognition
from loadstone.diagnosis.checking import Report
from loadstone.engine.outputs import RequestMetrics
from loadstone.engine.settings import EngineSettings
from loadstone.errors import Problem
from loadstone.load.summary import Summary
from loadstone.server import app
from loadstone.server.service import load_service
from loadstone.server.settings import ServerSettings
from loadstone.server.tgis import transport
from loadstone.text import Tokenizer
from tests.cli.harness import write_model

LISTED = Path(__file__).with_name("public.txt")


def signature(function):
    """Without annotations, whose spelling differs between Pythons."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def fields_of(kind):
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield field.name + ("" if default is dataclasses.MISSING else f" = {default!r}")


def members_of(kind):
    if dataclasses.is_dataclass(kind):
        positional = ", ".join(field.name for field in dataclasses.fields(kind) if not field.kw_only)
        if positional:
            yield f"({positional})"
        yield from (f".{field}" for field in fields_of(kind))
    for name, member in inspect.getmembers(kind):
        if name in ("__init__", "__len__") or not name.startswith("_"):
            if isinstance(member, property):
                yield f".{name}"
            elif inspect.isfunction(member) and (name != "__init__" or kind is loadstone.LLM):
                yield f".{name}{signature(member)}"


def python_names():
    for name in loadstone.__all__:
        if inspect.isfunction(value := getattr(loadstone, name)):
            yield f"{name}{signature(value)}"
        else:
            yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
            yield from (name + member for member in members_of(value))


def commands():
    """Each under a short label."""
    own = {name: importlib.import_module(f"loadstone.cli.{name}") for name in main._COMMANDS}
    found = {name: getattr(module, name.upper()) for name, module in own.items()}
    for place in recognition._PROGRAMS.values():
        program = recognition._loaded(place)
        found[label_of(place)] = distserve._CONVERTER if program is distserve.convert else program
    return {label: getattr(each, "command", each) for label, each in found.items()}


def label_of(place):
    return ":".join(dict.fromkeys(place.lower().split(".")))


def command_lines():
    for label, command in commands().items():
        forms = [form for form, place in recognition._PROGRAMS.items() if label_of(place) == label] or [label]
        operands = [operand.usage for operand in command.operands]
        yield from (f"{' '.join([form, *operands])}: {label}" for form in forms)


def with_users(pairs):
    users = defaultdict(dict)
    for entry, user in pairs:
        users[entry][user] = None
    return [f"{entry}: {' '.join(names)}" for entry, names in sorted(users.items())]


def flags():
    for label, command in commands().items():
        spellings = defaultdict(list)
        for name, (flag, _) in command.spellings.items():
            if name.startswith("-"):
                spellings[id(flag)].append(name)
        for names in spellings.values():
            flag, _ = command.spellings[names[0]]
            value = f" {flag.metavar}{'...' if flag.many else ''}" if flag.metavar else ""
            if flag.verdict is None:
                yield " ".join(names) + value, label
            elif flag.verdict.fix is None:
                yield f"{' '.join(names)}{value} (no effect)", label
            elif flag.verdict.harmless:
                yield f"{' '.join(names)} {'|'.join(flag.verdict.harmless)} (only)", label


def variables():
    for label, command in commands().items():
        for variable, name in command.variables.items():
            if (verdict := command.spellings[name][0].verdict) is None or verdict.fix is None:
                yield variable if name == variable else f"{variable} is {name}", label


def own_variables():
    sources = (path.read_text() for path in Path(loadstone.__file__).parent.rglob("*.py"))
    return sorted({name for source in sources for name in re.findall(r'"(LOADSTONE_[A-Z_]+)"', source)})


def routes(service):
    """Those under /page/ belong to the web page, and change with it."""
    application = app.create_app(service, is_local=True)
    every = [*application.routes, *(route for module in app._MODULES for route in module.router.routes)]
    http = {f"{route.path} {method}" for route in every for method in getattr(route, "methods", ())}
    yield from sorted(route for route in http if not route.startswith("/page/"))
    for handler in transport._handlers(service):
        yield from (f"{method} gRPC" for method in handler._method_handlers)


def request_fields():
    for module in app._MODULES:
        for path, bodies in module.router.bodies.items():
            yield from ((name, path) for body in bodies for name in body.model_fields)


def metrics(service):
    for family in service.metrics.registry.collect():
        if not family.name.startswith("process_"):
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
            yield f"{family.name} {family.type} {{{', '.join(labels)}}}"


def surface(folder):
    service = load_service(EngineSettings(model=write_model(folder), max_model_len=64, threads=1), ServerSettings())
    sections = {
        "Python": python_names(),
        "Each of CheckpointError.problems": fields_of(Problem),
        "Keywords of LLM": fields_of(EngineSettings),
        "What load_tokenizer returns": members_of(Tokenizer),
        "RequestOutput.metrics": fields_of(RequestMetrics),
        "Commands, and their labels below": command_lines(),
        "Flags, but for those that are always refused": with_users(flags()),
        "Variables that stand for flags": with_users(variables()),
        "Loadstone's own variables": own_variables(),
        "Keys of check --json": ["ok", *(field.name for field in dataclasses.fields(Report))],
        "Keys of bench --json": ["settings", *(field.name for field in dataclasses.fields(Summary))],
        "Routes": routes(service),
        "Fields of requests": with_users(request_fields()),
        "Metrics": metrics(service),
    }
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


def test_the_public_surface_is_as_listed(tmp_path):
    listed, found = LISTED.read_text().splitlines(), surface(tmp_path).splitlines()
    changes = "\n".join(difflib.unified_diff(listed, found, "public.txt", "the source", n=0, lineterm=""))
    assert not changes, f"{changes}\n{__doc__}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        LISTED.write_text(surface(Path(scratch)))
