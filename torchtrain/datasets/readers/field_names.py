"""The names that data sets give to the fields of their records, in lower case. Earlier ones are preferred."""

CONVERSATIONS = ("messages", "conversations", "conversation")
TEXTS = ("text", "content")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
RESPONSES = ("output", "response", "completion", "chosen", "solution", "answer")
REJECTED = ("rejected", "rejected_response")

INPUTS = ("context", "input")
PASSAGES = ("passage", "article", "document", "paragraph", "story")
CHOICES = ("choices", "options")
SYSTEMS = ("system", "system_prompt", "system_message")
REASONING = ("reasoning_content", "thinking", "reasoning")
FOR_TEMPLATE = ("tools", "functions", "documents", "chat_template_kwargs", "enable_thinking")
MEDIA = ("image", "images", "image_url", "pixel_values", "video", "videos", "audio", "audios")

LABELS = ("label", "kto_tag")
WEIGHTS = ("weight", "loss_weight", "sample_weight")
TARGET_MASKS = ("loss_mask", "completion_mask", "assistant_masks")

# All that bear on a record of each kind.
BESIDE_TEXT = {*RESPONSES, *REJECTED, *MEDIA, *WEIGHTS, *TARGET_MASKS, "labels", "content"}
BESIDE_IDS = {
    *(*MEDIA, *LABELS, *WEIGHTS, *TARGET_MASKS),
    *("labels", "label_ids", "attention_mask", "seq_lengths", "position_ids"),
}
BESIDE_TURNS = {
    *(*BESIDE_TEXT, *TEXTS, *PROMPTS, *INPUTS, *PASSAGES, *CHOICES, *SYSTEMS, *REASONING, *FOR_TEMPLATE, *LABELS),
    *("history", "tool_calls", "train_on"),
}

# The last word, or the first, in the name of a field that describes a record and is no part of it, however long it is.
METADATA = {
    *("id", "uuid", "url", "link", "path", "file", "filename", "name", "title", "author", "date", "score", "label"),
    *("source", "origin", "dataset", "model", "seed", "language", "lang", "license", "licence", "copyright"),
    *("citation", "attribution", "category", "topic", "subject", "domain", "type", "tag", "keyword", "note", "comment"),
    *("meta", "metadata", "info"),
}
METADATA_PREFIXES = {"meta", "metadata", "original"}
