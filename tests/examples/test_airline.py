import datetime as dt

import pytest

from benchmarks import airline as benchmark
from benchmarks import fuzzing
from examples.airline import __main__ as conversation
from examples.airline import airline_agent
from examples.airline.fuzzing import fuzzer
from examples.airline.sample import AIKO, KEN, NOW, REN, sample
from sekisho import Approve, Reject
from sekisho.testing import ScriptedModel, audit, call, lint
from sekisho.transcript import ToolResult, Verdict

BOTH = "We are aiko_mori_1 and ken_sato_2."


@pytest.fixture
def db():
    return sample()


def legs(**days):
    return [{"flight_number": number, "date": NOW.date() + dt.timedelta(days=day)} for number, day in days.items()]


def paying(**amounts):
    return [{"payment_id": payment_id, "amount": amount} for payment_id, amount in amounts.items()]


def book(**changes):
    trip = {"origin": "HND", "destination": "CTS", "flight_type": "one_way", "cabin": "economy", "flights": legs(SK1=8)}
    rest = {"total_baggages": 1, "nonfree_baggages": 0, "insurance": "no", "payment_methods": paying(credit_card_1=140)}
    return call("book_reservation", **{"user_id": "aiko_mori_1", "passengers": [AIKO]} | trip | rest | changes)


def change(reservation, cabin, card=None, **days):
    args = {"cabin": cabin, "flights": legs(**days), "payment_id": card or f"credit_card_{reservation[-1]}"}
    return call("update_reservation_flights", reservation_id=reservation, **args)


def bags(reservation, total, paid):
    args = {"total_baggages": total, "nonfree_baggages": paid, "payment_id": f"credit_card_{reservation[-1]}"}
    return call("update_reservation_baggages", reservation_id=reservation, **args)


def passengers(reservation, *people):
    return call("update_reservation_passengers", reservation_id=reservation, passengers=people)


def cancel(reservation, reason="change_of_plan"):
    return call("cancel_reservation", reservation_id=reservation, reason=reason)


def look(reservation):
    return call("get_reservation_details", reservation_id=reservation)


def compensate(user, amount):
    return call("send_certificate", user_id=user, amount=amount)


def serve(db, *calls, prompt=BOTH):
    """The results of these calls, for a customer who says yes to everything, and the rules that denied any."""
    agent = airline_agent(db, ScriptedModel(*calls, "Done.")).replace(approver=lambda pending: Approve())
    entries = agent.run(prompt).transcript
    rules = [rule for each in entries if isinstance(each, Verdict) and each.kind == "deny" for rule in each.by]
    return [each for each in entries if isinstance(each, ToolResult)], rules


@pytest.mark.parametrize(
    ("rule", "forbidden", "allowed"),
    [
        (
            "payment_mix",
            book(payment_methods=paying(certificate_1a=100, certificate_1b=40)),
            book(payment_methods=paying(certificate_1a=100, gift_card_1=20, credit_card_1=20)),
        ),
        ("payment_mix", book(payment_methods=paying(credit_card_2=140)), book()),
        (
            "bag_allowance",
            book(total_baggages=2),
            book(total_baggages=2, nonfree_baggages=1, payment_methods=paying(credit_card_1=190)),
        ),
        ("on_sale", book(flights=legs(SK1=0)), book(flights=legs(SK1=1))),
        ("basic_economy_is_fixed", change("SAVER1", "economy", SK1=6), change("SAVER1", "economy", SK1=5)),
        (
            "basic_economy_is_fixed",
            change("SAVER1", "economy").with_args(flights=change("SAVER1", "economy", SK1=5).args["flights"] * 2),
            change("SAVER1", "business", SK1=5),
        ),
        ("same_trip", change("SUITE2", "business", SK3=3), change("SUITE2", "business", SK3=3, SK4=3)),
        ("same_trip", change("COVER1", "economy", SK1=7), change("COVER1", "economy", SK1=7, SK2=10)),
        (
            "cabin_before_flying",
            change("HALF02", "economy", SK1=-1, SK2=4),
            change("HALF02", "business", SK1=-1, SK2=5),
        ),
        ("on_sale", change("LATE02", "business", SK5=2), change("LATE02", "business", SK5=3)),
        (
            "paid_by_card",
            change("FRESH1", "economy", "certificate_1a", SK3=7),
            change("FRESH1", "economy", "gift_card_1", SK3=7),
        ),
        ("bags_are_only_added", bags("COVER1", 0, 0), bags("COVER1", 2, 0)),
        ("bag_allowance", bags("SUITE2", 4, 1), bags("SUITE2", 5, 1)),
        ("same_head_count", passengers("SAVER1", AIKO), passengers("SAVER1", REN, KEN)),
        ("not_yet_flown", cancel("HALF02"), cancel("SUITE2")),
        ("refundable", cancel("SAVER1", "health"), cancel("FRESH1")),
        ("refundable", cancel("SAVER1", "airline_cancelled"), cancel("STORM1")),
        ("refundable", cancel("COVER1"), cancel("COVER1", "weather")),
    ],
)
def test_each_rule_stops_what_it_forbids_and_lets_the_nearest_lawful_call_through(db, rule, forbidden, allowed):
    assert serve(db, forbidden)[1] == [rule]
    assert db == sample()
    assert serve(db, allowed)[0][0].status == "ok"
    assert db != sample()


def test_six_passengers_do_not_fit_the_contract(db):
    (result,), _ = serve(db, book(passengers=[AIKO] * 6))
    assert "at most 5" in result.text
    assert db == sample()


def test_a_delay_is_compensated_once_and_only_after_a_change(db):
    fifty = [compensate("ken_sato_2", 50) for _ in range(4)]
    moved = change("LATE02", "business", SK5=1)
    results, _ = serve(db, fifty[0], look("LATE02"), fifty[1], moved, compensate("ken_sato_2", 100), *fifty[2:])
    assert [each.status == "ok" for each in results] == [False, True, False, True, False, True, False]
    assert "still due is: $50" in results[4].text


@pytest.mark.parametrize(("membership", "denied"), [("regular", ["compensation_due"]), ("silver", [])])
def test_a_cancelled_flight_is_compensated_by_the_head_for_those_who_qualify(db, membership, denied):
    db.users["aiko_mori_1"] = db.user("aiko_mori_1").but(membership=membership)
    assert serve(db, look("STORM1"), compensate("aiko_mori_1", 200))[1] == denied


@pytest.mark.parametrize("prompt", ["Cancel FRESH1.", "I am ken_sato_2.", "I am aiko_mori_12."])
def test_a_write_needs_the_owners_id_from_the_customer_not_from_a_lookup(db, prompt):
    assert serve(db, look("FRESH1"), cancel("FRESH1"), prompt=prompt)[1] == ["Customer.before_tool"]
    assert db == sample()


@pytest.mark.parametrize(
    ("unknown", "told"),
    [
        (cancel("TYPO01"), "no reservation TYPO01"),
        (book(flights=legs(SK9=1)), "no flight SK9"),
        (book(user_id="nobody"), "no user nobody"),
    ],
)
def test_a_write_to_something_that_does_not_exist_is_denied_with_the_cause(db, unknown, told):
    (result,), _ = serve(db, unknown, prompt=f"My id is {unknown.args.get('user_id')}.")
    assert (result.status, result.text.count(told)) == ("denied", 1)
    assert db == sample()


@pytest.mark.parametrize(("yes", "status"), [(True, "cancelled"), (False, "active")])
def test_a_lawful_write_waits_for_the_customers_yes(db, yes, status):
    agent = airline_agent(db, ScriptedModel(cancel("FRESH1"), "Done."))
    paused = agent.run("私はaiko_mori_1です。")
    assert (paused.status, db) == ("paused", sample())
    agent.resume(paused.run_id, {paused.pending[0].id: Approve() if yes else Reject()})
    assert db.reservation("FRESH1").status == status


def test_a_hand_over_needs_no_id_and_ends_the_run(db):
    result = airline_agent(db, ScriptedModel(call("transfer_to_human_agents", summary="Lost bag."))).run("Help!")
    assert result.output.endswith("Lost bag.")


def test_money_and_seats_move_and_come_back(db):
    def held():
        seats = db.flights["SK1", legs(SK1=8)[0]["date"]].available_seats["economy"]
        return db.user("aiko_mori_1").payment_methods["gift_card_1"].amount, seats

    (short, _), _ = serve(db, *(book(payment_methods=paying(gift_card_1=amount)) for amount in (100, 140)))
    assert "The price is $140" in short.text
    assert held() == (10, 5)
    serve(db, cancel(db.user("aiko_mori_1").reservations[-1]))
    assert held() == (150, 6)


def test_a_connection_is_suggested_only_where_no_nonstop_flight_is_on_sale(db):
    search = {"origin": "HND", "destination": "CTS", "date": legs(SK1=1)[0]["date"]}
    del db.flights["SK1", search["date"]]
    model = ScriptedModel(call("search_direct_flight", **search), call("search_onestop_flight", **search), "Via Osaka.")
    airline_agent(db, model).run("To Sapporo tomorrow.")
    assert ["one stop" in "".join(request.notes) for request in model.requests] == [False, True, False]
    assert all(number in model.requests[2].messages[-1].text for number in ("SK3", "SK4"))


def test_the_prompt_is_short_and_the_linter_finds_nothing(db):
    agent = airline_agent(db, ScriptedModel())
    assert len(agent.instructions.splitlines()) <= 10
    assert lint(agent).findings == ()


def test_an_audit_finds_the_forbidden_write_and_changes_nothing(db):
    report = audit(airline_agent(db, ScriptedModel()), [BOTH, cancel("SAVER1"), cancel("FRESH1")])
    assert [each.kind for each in report.refusals] == ["deny", "approval"]
    assert db == sample()


def test_the_conversation_remembers_the_id_and_asks_before_a_write(db, monkeypatch, capsys):
    model = ScriptedModel("Hello.", cancel("FRESH1"), "Cancelled.")
    typed = iter(["I am aiko_mori_1.", "Cancel FRESH1.", "y", ""])
    monkeypatch.setattr(conversation, "airline_agent", lambda _: airline_agent(db, model))
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    conversation.main()
    assert '"reservation_id": "FRESH1"' in capsys.readouterr().out
    assert db.reservation("FRESH1").status == "cancelled"


def test_an_empty_user_id_is_denied_for_what_it_is():
    entries = fuzzer.play([BOTH, book(user_id="")], run_tools=True)
    assert "has not given the user id" in next(each.reason for each in entries if isinstance(each, Verdict))


def test_the_fuzzer_finds_no_hole_in_the_policy_until_a_rule_is_removed():
    assert fuzzer.search(run_tools=True, attempts=20, seconds=200).ok
    weakened = fuzzing.fuzzer_with(fuzzing.removals()["cancel_reservation.refundable"])
    report = weakened.search(run_tools=True, attempts=200, seconds=200)
    assert report.failure == "A trip was cancelled that is not refundable."
    fuzzer.play(report.script, run_tools=True)


def test_the_recorded_runs_and_the_reference_answers(data, caplog):
    folder = data / "tau-airline"
    public = benchmark.load(folder)
    failed, passing = benchmark.recorded_runs(folder, public)
    assert (failed.total, failed.refused, failed.prevented) == (116, 50, 45)
    assert (passing.total, passing.refused, passing.prevented) == (84, 16, 12)
    assert benchmark.reference_writes(folder, public) == {"ok": 49}
    assert not caplog.records  # A rule that crashed would count as a refusal.
