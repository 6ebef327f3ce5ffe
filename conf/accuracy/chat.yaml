# Through the model's chat template, with each shot as a turn of its own.
apply_chat_template: true
min_tokens: 0
