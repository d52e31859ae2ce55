"""Imported by the fork server alone."""

from tests.journal.victims import warm_up

warm_up()
