"""Where each layout keeps its turns. To add one, write a function and list it in ``LAYOUTS``."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from qwen_vl_safe._records.cells import Cell, Fields, as_list, decoded, entries, shape_of
from qwen_vl_safe._records.record import Json, Named, Purpose, RefusedError

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
# These names may mean something else, so they count only if they hold turns.
_RARER_MESSAGE_COLUMNS = ("texts", "dialog", "dialogue", "chat", "turns", "contents")
_QUESTION_COLUMNS = ("query", "prompt", "question", "problem", "instruction", "input")
_COMPLETION_COLUMNS = ("response", "completion", "output")
_ANSWER_COLUMNS = (*_COMPLETION_COLUMNS, "answer", "target", "targets", "answer_key", "answers")
# What a reward or a metric compares with. It is not written to be imitated.
_REFERENCE_COLUMNS = ("solution", "answer", "ground_truth", "reward_model")
_PREFERRED_COLUMNS = ("chosen", "chosen_messages")
_PART_OF_A_QUESTION = re.compile(
    r"(choice|option|candidate)(s|_?[a-h\d])?|[a-h]|a\d|context|passage|paragraph|hint|"
    + "|".join(_QUESTION_COLUMNS)
)
_START_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
_SYSTEM_COLUMNS = (
    "system",
    "system_prompt",
    "system_message",
    "system_instruction",
    "systeminstruction",
)
_ERNIES_ROLES = {"mask": "user", "no_mask": "assistant"}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ASKING_KEYS = ("user", "human", "question", "query", "input")
_ANSWERING_KEYS = ("assistant", "gpt", "bot", "answer", "response", "output")

EXPECTED = (
    f"a conversation under one of {[*MESSAGE_COLUMNS, 'texts']}, a question under one of "
    f"{list(_QUESTION_COLUMNS)}, or media under 'images', 'videos' or 'audios'"
)


class Message(NamedTuple):
    """A turn as its layout holds it, before its role and content are understood."""

    role: object
    content: Cell
    fields: Fields | None = None  # its other keys
    is_context: bool = False  # an answer in here is not to be learned
    is_column: bool = False  # so an object is a part only if it says what type of part


class Found(NamedTuple):
    messages: list[Message]
    purpose: Purpose | None = None  # if the layout itself tells
    # What the purpose is if the conversation turns out not to end with an answer.
    if_unanswered: Purpose | None = None


class RecordLayout(NamedTuple):
    name: str
    find: Callable[[Fields], Found | None]
    adds_missing_tags: bool = False  # even if the text has some, as ms-swift does


def _conversation(row: Fields) -> Found | None:
    column = row.take(*MESSAGE_COLUMNS)
    if column is None:
        column = row.take(*(n for n in _RARER_MESSAGE_COLUMNS if _holds_turns(row.peek(n))))
    if column is None:
        return None
    messages = messages_in(column)
    if messages and str(messages[-1].role).lower() in _ASKING_KEYS:
        messages += _answer_in(row.take(*_COMPLETION_COLUMNS))
    return Found(messages, if_unanswered=_other_purpose(row))


def _implicit_prompt(row: Fields) -> Found | None:
    """TRL's and LLaMA-Factory's preference data, in which each side is a whole conversation."""
    chosen = row.peek(*_PREFERRED_COLUMNS)
    if chosen is None or not _holds_turns(chosen):
        return None
    messages = messages_in(chosen)
    if len(messages) < 2:
        return None
    row.take(chosen.key)
    return Found(messages, Purpose.PREFERENCE)


def _prompt_and_completion(row: Fields) -> Found | None:
    prompt = row.peek("prompt", "problem", "query")
    if prompt is None or not _holds_turns(prompt):
        return None
    row.take(prompt.name)
    context = [message._replace(is_context=True) for message in messages_in(prompt)]
    completion = row.take(*_COMPLETION_COLUMNS)
    if completion is None:
        return Found(context, _other_purpose(row) or Purpose.PROMPT)
    return Found(context + _answer_in(completion))


def _alpaca(row: Fields) -> Found | None:
    instruction, given = row.peek("instruction"), row.peek("input")
    if instruction is None or given is None or row.peek("query", "prompt", "question", "problem"):
        return None
    if not (isinstance(instruction.value, str) and isinstance(given.value, (str, int, float))):
        raise RefusedError(
            f"its 'instruction' and 'input' must be text, not {shape_of(given.value)}"
        )
    row.take("instruction")
    row.take("input")
    return _answered(Cell(given.at, f"{instruction.value}\n{given.value}"), row)


def _question_and_answer(row: Fields) -> Found | None:
    question = row.take(*_QUESTION_COLUMNS)
    return None if question is None else _answered(question, row)


def _ernie(row: Fields) -> Found | None:
    """Texts that are marked as masked or not, and media that name the text which they precede."""
    column = row.take("text_info")
    if column is None:
        return None
    texts = [Fields(_object(each), each.at) for each in entries(decoded(column.value), column.at)]
    parts: list[list[Cell]] = [[] for _ in texts]
    for kind in ("image", "video"):
        listed = row.take(f"{kind}_info")
        for entry in entries(decoded(listed.value), listed.at) if listed else ():
            info = _object(entry)
            index = info.get("matched_text_index")
            if not isinstance(index, int) or not 0 <= index < len(texts):
                raise RefusedError(f"the 'matched_text_index' {index!r:.20} names no text")
            parts[index].append(Cell((*entry.at, "image_url"), Named(kind, info.get("image_url"))))
    has_system = row.take("is_system")
    messages: list[Message] = []
    for text, media in zip(texts, parts, strict=True):
        tag = text.take("tag")
        role = _ERNIES_ROLES.get(str(tag and tag.value), tag and tag.value)
        content = _content(text, ("text",))
        if has_system and has_system.value and not messages:
            role = "system"
        if role == "user" and messages and messages[-1].role == role:
            media = entries(messages.pop().content.value, ()) + media
        if role == "user" or media:
            content = content._replace(value=[*media, content])
        messages.append(Message(role, content, text))
    return Found(messages)


def _object(entry: Cell) -> Json:
    if not isinstance(entry.value, Mapping):
        raise RefusedError(f"{entry.at[0]!r} must list objects, not {shape_of(entry.value)}")
    return entry.value


LAYOUTS = (
    RecordLayout("conversation", _conversation),
    RecordLayout("chosen and rejected", _implicit_prompt),
    RecordLayout("prompt and completion", _prompt_and_completion),
    RecordLayout("ERNIE", _ernie),
    RecordLayout("Alpaca", _alpaca),
    RecordLayout("question and answer", _question_and_answer, adds_missing_tags=True),
)


def _answered(question: Cell, row: Fields) -> Found:
    _refuse_broken_turns(question)
    asked = [Message("user", question)]
    # In files for RL, a problem's answer is what the reward looks for.
    is_problem = question.name == "problem"
    answer = row.take(*(_COMPLETION_COLUMNS if is_problem else _ANSWER_COLUMNS))
    empty = [key for key in ("answer", *_COMPLETION_COLUMNS) if _is_empty(row.given.get(key))]
    if answer is None and empty and not is_problem:  # as where nothing is to be found
        answer = Cell((*row.at, empty[0]), "[]")
    if answer is None and not is_problem and not row.peek(*_PREFERRED_COLUMNS):
        answer = row.take("text", "content")
    if answer is None:
        return Found(asked, if_unanswered=_other_purpose(row))
    _require_whole_question(question, row)
    if answer.name == "answers":
        answer = _only_answer(answer)
    return Found(asked + _answer_in(answer))


def _is_empty(value: object) -> bool:
    return isinstance(value, list) and not value


def _require_whole_question(question: Cell, row: Fields) -> None:
    """A model cannot learn to answer "B" to a question whose choices it is not shown."""
    for other in row.unread():
        if not _PART_OF_A_QUESTION.fullmatch(other.name):
            continue
        value = decoded(other.value)
        if isinstance(value, Mapping):
            value = list(value.values())
        if not all(_is_quoted(piece.value, question.value) for piece in entries(value, ())):
            raise RefusedError(
                f"the column {other.key!r} looks like a part of the question, and {question.key!r} "
                f"does not hold it; write it into {question.key!r}, or remove the column"
            )


def _is_quoted(piece: object, question: object) -> bool:
    """As a whole, so that the choice 1 is not found in 12."""
    words, text = str(piece).strip(), str(question)
    if not (words in text and len(words) < 20 and words.isascii()):
        return words in text
    return re.search(rf"(?<![^\W_]){re.escape(words)}(?![^\W_])", text, re.ASCII) is not None


def _only_answer(answers: Cell) -> Cell:
    first, *others = entries(answers.value, answers.at)
    if any(other.value != first.value for other in others) or isinstance(first.value, Mapping):
        raise RefusedError(
            f"the column {answers.key!r} has several answers; put the one to learn under 'answer'"
        )
    return first


def _answer_in(column: Cell | None) -> list[Message]:
    if column is None:
        return []
    if column.name in _COMPLETION_COLUMNS and _holds_turns(column):
        messages = messages_in(column)
        if str(messages[0].role).lower() not in _ASKING_KEYS:
            return messages
    _refuse_broken_turns(column)
    return [Message("assistant", column, is_column=True)]


def _refuse_broken_turns(column: Cell) -> None:
    """A spreadsheet cuts long cells. What is left of a list of messages must not pass for text."""
    text = column.value
    if isinstance(text, str) and _START_OF_TURNS.match(text) and decoded(text) is text:
        raise RefusedError(f"{column.key!r} starts as a list of messages, and is not valid JSON")


def _other_purpose(row: Fields) -> Purpose | None:
    if row.peek(*_PREFERRED_COLUMNS, "chosen_response", "better_response"):
        return Purpose.PREFERENCE
    if row.peek(*_REFERENCE_COLUMNS):
        return Purpose.PROMPT
    return None


def reference_in(row: Fields) -> object:
    column = row.peek(*_REFERENCE_COLUMNS, *_PREFERRED_COLUMNS, "label")
    if column is None:
        return None
    if isinstance(column.value, Mapping):  # verl's ``reward_model``
        return column.value.get("ground_truth", column.value)
    return column.value


def with_preamble(messages: list[Message], row: Fields) -> list[Message]:
    """Puts in the columns for the system's text and for earlier rounds, which any layout has."""
    has_system = bool(messages) and str(messages[0].role).lower() == "system"
    system, rest = messages[:has_system], messages[has_system:]
    if not has_system:
        column = row.take(*_SYSTEM_COLUMNS)
        system = [] if column is None else [Message("system", _unwrapped(column))]
    history = row.take("history", "chat_history")
    if history is None:
        return [*system, *rest]
    try:
        earlier = messages_in(history)
    except RefusedError as error:
        raise RefusedError(
            f"{history.key!r} must list pairs of a question and its answer, or messages; write "
            f"anything else into the question ({error})"
        ) from error
    said = [[each.content.value for each in turns[: len(earlier)]] for turns in (earlier, rest)]
    # A list of messages may hold its history already. One question and its answer cannot.
    is_repeated = bool(rest) and said[0] == said[1] and not rest[-1].is_column
    return [*system, *rest] if is_repeated else [*system, *earlier, *rest]


def _unwrapped(system: Cell) -> Cell:
    """Gemini's is an object that has parts."""
    if isinstance(system.value, Mapping) and "parts" in system.value:
        return Cell((*system.at, "parts"), system.value["parts"])
    return system


def is_message(value: object) -> bool:
    """Whether it is one turn. A row may have a column named ``role`` or ``from`` too."""
    if not isinstance(value, Mapping) or all(value.get(key) is None for key in _ROLE_KEYS):
        return False
    has_content = any(key in value for key in (*_CONTENT_KEYS, "tool_calls"))
    return has_content and not any(key in value for key in (*MESSAGE_COLUMNS, *_QUESTION_COLUMNS))


def _holds_turns(column: Cell | None) -> bool:
    listed = None if column is None else as_list(decoded(column.value))
    if listed is None or len(listed) == 0 or not isinstance(listed[0], Mapping):
        return False
    first = Fields(listed[0])
    if first.peek(*_ROLE_KEYS):
        return any(key in listed[0] for key in (*_CONTENT_KEYS, "tool_calls"))
    return column is not None and column.name == "texts" and bool(first.peek(*_ASKING_KEYS))


def messages_in(column: Cell) -> list[Message]:
    """The turns in a list of messages, or of pairs of a question and its answer."""
    value = decoded(column.value)
    if isinstance(value, Mapping):
        value = _by_turn(value)
    if as_list(value) is None:
        raise RefusedError(f"the conversation is not a list of messages, but {shape_of(value)}")
    return [message for entry in entries(value, column.at) for message in _messages_of(entry)]


def _by_turn(lists: Mapping[str, object]) -> list[Mapping[str, object]]:
    """Older ``datasets`` store a list of objects as an object of lists."""
    columns = [as_list(each) for each in lists.values()]
    filled = [each for each in columns if each is not None]
    if len(filled) < len(columns) or len(set(map(len, filled))) != 1:
        return [lists]
    return [dict(zip(lists, values, strict=True)) for values in zip(*filled, strict=True)]


def _messages_of(entry: Cell) -> Iterator[Message]:
    if isinstance(entry.value, Mapping):
        fields = Fields(entry.value, entry.at)
        role = fields.take(*_ROLE_KEYS)
        if role is None:
            yield from _round(fields)
        else:
            yield Message(role.value, _content(fields, _CONTENT_KEYS), fields)
        return
    pair = entries(entry.value, entry.at)
    if len(pair) != 2 or any(isinstance(each.value, Mapping) for each in pair):
        raise RefusedError(
            f"the conversation is not a list of messages: one entry is {shape_of(entry.value)}"
        )
    yield Message("user", pair[0])
    yield Message("assistant", pair[1])


def _round(fields: Fields) -> Iterator[Message]:
    """A question and its answer in one object, as in FineVision, ms-swift and XTuner."""
    if not any(key in fields.given for key in _ASKING_KEYS):
        raise RefusedError(f"a message has no 'role', only {shape_of(fields.given)}")
    system = fields.take("system")
    if system is not None:
        yield Message("system", system)
    question = _content(fields, _ASKING_KEYS)
    if any(key in fields.given for key in _ANSWERING_KEYS):
        answer = _content(fields, _ANSWERING_KEYS)
        yield Message("user", question)
        yield Message("assistant", answer, fields)
    else:
        yield Message("user", question, fields)


def _content(fields: Fields, names: tuple[str, ...]) -> Cell:
    """Unlike any other value, content that is empty differs from content that is null."""
    filled = fields.take(*names)
    if filled is not None:
        return filled
    key = next((name for name in names if fields.given.get(name) is not None), names[0])
    return Cell((*fields.at, key), fields.given.get(key))
