"""The teacher: the privileged context that it sees, the device that it runs on, its pass, and its EMA."""

from opsd.teacher.context import add_privilege, overridden_settings, teachers_template
from opsd.teacher.ema import EMA
from opsd.teacher.placement import place_teacher
from opsd.teacher.scoring import Teacher
from opsd.teacher.shuffling import choose_donors, with_privilege_of
