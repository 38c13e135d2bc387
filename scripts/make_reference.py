"""Write the generated part of the reference from the code: python scripts/make_reference.py

Each page keeps what stands above its marker. Below it, typer gives the commands, pydantic the settings, and griffe
the docstrings.
"""

import inspect
import json
from annotationlib import Format
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, get_args, get_origin

import griffe
import typer
from typer.main import get_command

import toughen
from toughen import analysis, attacks, engine, evaluation, methods, studies
from toughen.cli import app
from toughen.cli.catalog import sections_of
from toughen.config import Config
from toughen.utils.settings import Settings

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
MARKER = "<!-- All below is written from the code by `python scripts/make_reference.py`. -->"

# Presets, time budgets or the data decide these, so the default of their field is not what a user gets.
CHOSEN_SETTINGS = {
    *("model", "preset", "method", "eps", "eps_warmup", "epochs", "batch_size", "lr", "average", "validation"),
    *("balance", "image_size", "augment.crop", "augment.flip"),
    *("optimizer.name", "optimizer.weight_decay", "schedule.name", "schedule.warmup"),
}

# The other members of a threat are for toughen's own attacks.
PUBLIC_MEMBERS = {toughen.Threat: ("describe", "scaled", "sample", "step", "project", "allows", "measure")}


def table(header, rows):
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def required(text, owner):
    """Return the text that describes `owner`, which the reference cannot do without."""
    if not text:
        raise LookupError(f"{owner} needs a docstring or a help text, for the reference.")
    return text


# Commands


def commands_page():
    program = get_command(app)
    yield from describe_command("toughen", program)
    for name, command in program.commands.items():
        yield from describe_command(f"toughen {name}", command)


def describe_command(name, command):
    description, _, examples = command.help.partition("\b\n")
    yield f"## {name}"
    yield description.strip()
    if examples:
        yield f"```text\n{examples}\n```"
    context = typer.Context(command)
    rows = []
    for parameter in command.params:
        required(parameter.help, f"{name}: {parameter.name}")
        usage, meaning = parameter.get_help_record(context)
        if parameter.param_type_name == "argument":
            usage = parameter.metavar + ("..." if parameter.nargs == -1 else "")
        rows.append([f"`{usage}`", meaning])
    yield table(["Argument or option", "Meaning"], rows)


# Settings


def settings_page():
    yield "## The run"
    yield settings_table(Config, "")
    for name, field in Config.model_fields.items():
        if is_group(field):
            yield f"## {name}"
            yield settings_table(field.annotation, f"{name}.")
    for kind, base in methods.KINDS.items():
        yield f"## Method parts: {kind}"
        for name, part in methods.PARTS.items():
            if issubclass(part, base) and part.settings_type.model_fields:
                yield f"### {name}"
                yield part.__doc__.partition("\n")[0]
                yield settings_table(part.settings_type, f"{name}.")


def is_group(field):
    return isinstance(field.annotation, type) and issubclass(field.annotation, Settings)


def settings_table(group, prefix):
    rows = []
    for name, field in group.model_fields.items():
        if is_group(field) or name == "parts":
            continue
        meaning = required(field_docstring(group, name), f"The setting {prefix}{name}")
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        if not all(f"`{choice}`" in meaning for choice in choices):
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        rows.append([f"`{prefix}{name}`", default_of(prefix + name, field), meaning])
    return table(["Setting", "Default", "Meaning"], rows)


def default_of(setting, field):
    if setting in CHOSEN_SETTINGS:
        return "[chosen](../explanations/defaults.md)"
    if field.default is None:
        return ""
    if isinstance(field.default, float):
        return f"`{field.default:g}`"
    return f"`{json.dumps(field.default).strip('"')}`"


def field_docstring(group, name):
    """Return the string below a field, in its class or the nearest base class that has one."""
    for owner in group.__mro__[: group.__mro__.index(Settings)]:
        member = parsed_module(inspect.getfile(owner))[owner.__name__].members.get(name)
        if member is not None and member.docstring is not None:
            return member.docstring.value
    return None


@cache
def parsed_module(file):
    return griffe.visit("module", Path(file), Path(file).read_text("utf-8"))


# Python


def python_page():
    public = [getattr(toughen, name) for name in toughen.__all__]
    classes = [member for member in public if inspect.isclass(member)]
    functions = [member for member in public if member not in classes]
    functions.sort(key=lambda function: inspect.getsourcelines(function)[1])
    yield ", ".join(f"[{one.__name__}](#toughen{one.__name__.lower()})" for one in functions + classes)
    yield "## Functions"
    for function in functions:
        yield from describe_function(function, f"toughen.{function.__name__}", "###")
    yield from describe_function(attacks.configure, "toughen.attacks.configure", "###")
    yield "## Classes"
    for member in classes:
        yield from describe_class(member, f"toughen.{member.__name__}")
    yield "## Objects that you get back"
    results = (evaluation.AttackResult, evaluation.ClassResult, evaluation.ImageResult, evaluation.GateResult)
    for member in (*results, evaluation.Preprocessing, analysis.Analysis, studies.StudyResult):
        yield from describe_class(member, member.__name__)


def parts_page():
    yield "## Base classes"
    for member in (methods.Part, methods.Adversary, methods.Objective, methods.Addon, methods.PartSettings):
        yield from describe_class(member, member.__name__)
    yield "## What the hooks get and give"
    arguments = (methods.Needs, methods.Context, methods.Batch, methods.Step, methods.Climb, methods.EpochEnd)
    for member in arguments:
        yield from describe_class(member, member.__name__)
    yield "### Engine"
    yield "The frozen model that an adversary attacks."
    for function in (engine.Engine.logits, engine.Engine.gradient):
        yield from describe_function(function, function.__qualname__, "####")
    yield "## For your own loop"
    yield from describe_class(methods.FaatLoss, "FaatLoss")
    for name in methods.__all__:
        if name.endswith("_loss"):
            yield from describe_function(getattr(methods, name), name, "###")


def describe_function(function, name, heading):
    yield f"{heading} {name}"
    yield signature(function, name)
    yield from describe_sections(sections(function, name))


def describe_class(owner, name):
    """Yield a class's docstring, one table of its attributes and properties, and then its methods."""
    own_sections = sections(owner, name)
    attributes = []
    for section in own_sections:
        if isinstance(section, griffe.DocstringSectionAttributes):
            attributes += named_rows(section)
    functions = {}
    for key, member in public_members(owner).items():
        if isinstance(member, property | cached_property):
            attributes.append([f"`{key}`", member.__doc__.partition("\n\n")[0]])
        else:
            functions[key] = getattr(owner, key)

    yield f"### {name}"
    is_made_by_users = any(isinstance(section, griffe.DocstringSectionParameters) for section in own_sections)
    if is_made_by_users:
        yield signature(owner.__init__, name)
    yield from describe_sections(own_sections)
    if attributes:
        yield table(["Attribute", "Meaning"], attributes)
    for key, function in functions.items():
        yield from describe_function(function, f"{owner.__name__}.{key}", "####")


def public_members(owner):
    """Return the properties and methods that a class defines and documents."""
    names = PUBLIC_MEMBERS.get(owner) or [key for key in vars(owner) if key == "__call__" or key[0] != "_"]
    members = {key: vars(owner)[key] for key in names}
    return {
        key: member
        for key, member in members.items()
        if (isinstance(member, property | cached_property) or inspect.isroutine(member)) and member.__doc__
    }


def sections(documented, name):
    return griffe.Docstring(required(documented.__doc__, name)).parse("google", warnings=False)


def named_rows(section):
    return [[f"`{entry.name}`", entry.description] for entry in section.value]


def describe_sections(docstring):
    for section in docstring:
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters():
                yield table(["Argument", "Meaning"], named_rows(section))
            case griffe.DocstringSectionOtherParameters():
                yield table(["Further keyword", "Meaning"], named_rows(section))
            case griffe.DocstringSectionReturns() | griffe.DocstringSectionRaises():
                descriptions = " ".join(entry.description for entry in section.value)
                yield f"**{section.kind.value.capitalize()}:** {descriptions}"


def signature(function, name):
    """Return a call's arguments and their defaults. Types are left out, as the tables say them in words."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    bare = [one.replace(annotation=one.empty) for key, one in parameters.items() if key not in ("self", "cls")]
    return f"`{name}{inspect.Signature(bare)}`"


# Recipes


def recipes_page():
    for topic in ("studies", "recipes"):
        for title, summaries in sections_of(topic).items():
            yield f"## {title}"
            yield table(["Name", "What it is"], [[f"`{name}`", summary] for name, summary in summaries.items()])


PAGES = {
    "commands.md": commands_page,
    "settings.md": settings_page,
    "python.md": python_page,
    "parts.md": parts_page,
    "recipes.md": recipes_page,
}


def current_text(page):
    """Return what a page should hold for the present code."""
    head = (REFERENCE / page).read_text("utf-8").partition(MARKER)[0]
    return "\n\n".join([head.strip(), MARKER, *PAGES[page]()]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (REFERENCE / page).write_text(current_text(page), "utf-8", newline="\n")
