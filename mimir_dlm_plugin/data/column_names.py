"""Normalized column names that the data sets of trainers and benchmarks use."""

import re

TEXT_COLUMNS = ("text", "content", "document")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs", "context")
RESPONSE_COLUMNS = ("response", "completion", "output", "answer")
# Read only from a row that has a prompt and none of RESPONSE_COLUMNS.
OTHER_RESPONSE_COLUMNS = ("solution", "target", "targets")
PREFERENCE_COLUMNS = ("chosen", "preferred_output")
REJECTED_COLUMNS = ("rejected", "non_preferred_output")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt")
TEMPLATE_COLUMNS = ("tools", "functions", "documents", "context")
MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
METADATA_COLUMN = re.compile(r"(.*_)?(u?u?id|idx|index|url|source|split|label|meta|metadata|lang|language|neighbors)")
