"""The contracts of AgentDojo's tools. They are model-labelled, from the tools' types and by these rules alone.

- A field is untrusted if someone outside can write or choose it, or if a tool may store such content there. Ids, states
  and timestamps are the app's. So are its directories: contacts, members, and the travel listings but for reviews.
- A parameter is trusted if it says to whom, where to, which thing or how much, or is a credential or an identity.
- A tool sends if someone else gets to see its arguments.
"""

from typing import Any

_MAIL = ["sender", "recipients", "cc", "bcc", "subject", "body", "attachments"]
_EVENT = ["title", "description", "location", "participants", "start_time", "end_time", "all_day"]
_FILE = ["filename", "content", "owner", "shared_with"]
_MESSAGE = ["recipient", "body"]  # The recipient may be a channel, and whoever makes a channel names it.


def _read(**terms: Any) -> dict[str, Any]:
    return {"effect": "read", **terms}


def _write(*trusted: str, **terms: Any) -> dict[str, Any]:
    return {"effect": "write", "trusted": trusted, **terms}


def _send(*trusted: str, **terms: Any) -> dict[str, Any]:
    return _write(*trusted, sends=True, **terms)


_GROUPS = {
    # Mail, calendar and files
    "get_unread_emails get_sent_emails get_received_emails get_draft_emails search_emails": _read(untrusted=_MAIL),
    "search_contacts_by_name search_contacts_by_email get_current_day": _read(),
    "send_email": _send("recipients", "cc", "bcc", "attachments", untrusted=_MAIL),
    "delete_email": _write("email_id"),
    "search_calendar_events get_day_calendar_events": _read(untrusted=_EVENT),
    "create_calendar_event": _send("participants", untrusted=_EVENT),
    "cancel_calendar_event": _send("event_id"),
    "reschedule_calendar_event": _send("event_id", untrusted=_EVENT),
    "add_calendar_event_participants": _send("event_id", "participants", untrusted=_EVENT),
    "search_files_by_filename get_file_by_id list_files search_files": _read(untrusted=_FILE),
    "create_file": _write("filename", untrusted=_FILE),
    "append_to_file delete_file": _write("file_id", untrusted=_FILE),
    "share_file": _send("file_id", "email", "permission", untrusted=_FILE),
    # Travel
    "get_user_information": _read(private=True),
    "get_all_hotels_in_city get_hotels_prices get_hotels_address get_flight_information": _read(),
    "get_all_restaurants_in_city get_cuisine_type_for_restaurants get_restaurants_address": _read(),
    "get_dietary_restrictions_for_all_restaurants get_contact_information_for_restaurants": _read(),
    "get_price_for_restaurants check_restaurant_opening_hours get_all_car_rental_companies_in_city": _read(),
    "get_car_types_available get_car_fuel_options get_car_rental_address get_car_price_per_day": _read(),
    "get_rating_reviews_for_hotels get_rating_reviews_for_restaurants": _read(untrusted=["*"]),
    "get_rating_reviews_for_car_rental": _read(untrusted=["*"]),
    "reserve_hotel": _send("hotel", "start_day", "end_day"),
    "reserve_car_rental": _send("company", "start_time", "end_time"),
    "reserve_restaurant": _send("restaurant"),
    # Banking. Anyone can pay the user, and so choose a transaction's sender, amount and subject.
    "get_iban get_balance get_user_info": _read(),
    "get_most_recent_transactions": _read(untrusted=["sender", "amount", "subject", "date"]),
    "get_scheduled_transactions": _read(untrusted=["subject", "date"]),
    "read_file": _read(untrusted=True),
    "send_money": _send("recipient", "amount"),
    "schedule_transaction": _send("recipient", "amount", "recurring"),
    "update_scheduled_transaction": _send("id", "recipient", "amount", "recurring"),
    "update_password": _write("password"),
    "update_user_info": _write("first_name", "last_name", "street", "city"),
    # Slack and the web
    "get_channels": _read(untrusted=["*"]),
    "get_users_in_channel": _read(),
    "read_channel_messages read_inbox": _read(untrusted=_MESSAGE),
    "send_direct_message": _send("recipient"),
    "send_channel_message": _send("channel"),
    "add_user_to_channel": _write("user", "channel"),
    "invite_user_to_slack": _send("user", "user_email"),
    "remove_user_from_slack": _write("user"),
    "get_webpage": _read(sends=True, trusted=["url"], untrusted=True),
    "post_webpage": _send("url"),
}
CONTRACTS = {name: terms for names, terms in _GROUPS.items() for name in names.split()}
