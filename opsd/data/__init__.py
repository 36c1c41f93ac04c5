"""Reading of users' data files into `Example`s, with their media, and the order in which a run trains on them.

Nothing here knows a model or imports torch. Start with `Source.examples` in `source.py`, which takes a row through
these stages:

1. `readers/` opens a file or dataset as rows, each a dictionary of columns.
2. `layouts.py` rewrites a row of any known layout as a native row, which has opsd's own fields (`prompt`, `answer`,
   `images` and so on). `names.py` lists the column names that it recognises, and `columns.py` records what each column
   was used for. `chats/`, `answer_columns.py`, `options.py`, `media_columns.py`, `grounding.py` and `code_sets.py` each
   handle one kind of column.
3. `locating.py` finds the row's media files, with `media_search.py`, `relocation.py` and `downloads.py`.
4. `rows.py` builds the student's and the teacher's messages, with `messages.py` and `templates.py`.

`images.py` and `video.py` decode media. `order.py` decides each step's rows, `held_out.py` splits off a held-out share,
and `questions.py` recognises equal questions. `writing.py` writes rows for `opsd convert`, and `reply_files.py` reads
the input of `opsd grade`. `charts.py` is the built-in task.
"""

from opsd.data.charts import BUILTIN_CHARTS, SplitName, write_chart_task
from opsd.data.chats.normal_form import as_chat, as_plain_message, parse_calls, with_calls_in_text, with_thought_in_text
from opsd.data.chats.thoughts import (
    CONTROL_TOKEN_MARKS,
    HARMONY_MARKS,
    KNOWN_MARKS,
    SWITCHABLE_MARKS,
    THINK_MARKS,
    ThoughtMarks,
    split_thought,
    to_think_tags,
)
from opsd.data.columns import describe_unread, unread_columns
from opsd.data.held_out import choose_held_out
from opsd.data.images import as_png, load_image, scaled_size
from opsd.data.messages import (
    count_past_exchanges,
    with_extra_image,
    with_question,
    with_slots,
    with_system_prompt,
    without_oldest_exchanges,
)
from opsd.data.names import plain_name
from opsd.data.order import DataOrder, image_budget_at
from opsd.data.questions import Question, describe_question, repeat_keys
from opsd.data.reply_files import read_reply_file
from opsd.data.rows import as_row
from opsd.data.source import Source
from opsd.data.templates import Template, compile_template, last_user_turn
from opsd.data.video import Clip, frames_in, load_video
from opsd.data.writing import as_native_json
