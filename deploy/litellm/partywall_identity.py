"""Tell Partywall whose request this is: the alias of the key's LiteLLM team is the tenant's name.

The policy needs `identity: {trusted_header: {proof: {env: PARTYWALL_PROOF}}}`, and both sides that variable.
"""

import os

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger


class Identity(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        if not user_api_key_dict.team_alias:
            raise HTTPException(403, "this key is of no team, so it is of no tenant")
        # A client can send headers of its own in either field.
        data.pop("headers", None)
        data["extra_headers"] = {
            "x-partywall-proof": os.environ["PARTYWALL_PROOF"],
            "x-partywall-tenant": user_api_key_dict.team_alias,
            "x-partywall-user": user_api_key_dict.user_id or "",
        }
        return data


hook = Identity()
