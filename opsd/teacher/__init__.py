"""The teachers: what each is shown, where it runs, and how it scores the student's samples.

Start at `Teacher` in `scoring.py`, which runs a local teacher. `ServedTeacher` is its counterpart for vLLM servers.

What a teacher is shown. Its "privilege" is whatever it sees that the student does not, such as the gold answer.

- `views.py` chooses the teachers of each example and builds their views, with `privilege.py`.
- `context.py` calls the plug-ins that write a teacher's prompt, and `built_in_contexts.py` has those that opsd ships.
- `shuffling.py` gives a teacher another row's privilege, as a control experiment.
- `spans.py` finds the part of a sample that a teacher scores, if that is not all of it.

How it scores.

- `micro_batches.py` runs all teachers over an update's micro-batches, and keeps their outputs for the loss.
- `scoring.py` and `prefix_cache.py` run a local teacher.
- `served.py`, `logprob_requests.py`, `server_checks.py` and `aligned_spans.py` query a served one.

Its weights.

- `placement.py` chooses its devices and dtype.
- `ema.py` updates a teacher that follows the student.
"""

from opsd.teacher.context import ContextPlugin
from opsd.teacher.ema import EMA
from opsd.teacher.micro_batches import score_batches
from opsd.teacher.placement import TeacherPlacement, choose_teacher_placements, teacher_dtype, weight_sharing_key
from opsd.teacher.privilege import compile_teacher_template, overridden_settings
from opsd.teacher.scoring import Teacher, TeacherInput, align_top_k_to_teacher
from opsd.teacher.served import ServedTeacher, unservable_row_message
from opsd.teacher.server_checks import connect_served_teacher
from opsd.teacher.shuffling import choose_donors
from opsd.teacher.spans import SpanFinder, cut_to_span, masked_to_span
from opsd.teacher.views import TeacherViews
