"""One LoRA epoch with TRL's SFTTrainer and peft. Takes the JSON that lora.py writes."""

import json
import sys
from itertools import islice

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Report(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print("data: ready", flush=True)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            print(f"step: {state.global_step}  loss: {logs['loss']}", flush=True)


job = json.loads(sys.argv[1])
with open(job["data"]) as file:
    records = [json.loads(line) for line in file]
settings = {
    "output_dir": job["folder"],
    "model_init_kwargs": {"dtype": getattr(torch, job["precision"])},
    "use_cpu": job["device"] == "cpu",
    "bf16": job["precision"] == "bfloat16",
    "num_train_epochs": 1,
    "max_length": job["seq_len"],
    "pad_to_multiple_of": None,  # its default pads for a GPU's kernels
    "optim": "adamw_torch_fused",
    "learning_rate": job["lr"],
    "adam_beta2": 0.95,
    "lr_scheduler_type": "constant",
    "torch_compile": job["compile"],
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": job["device"] == "cuda",
}
trainer = SFTTrainer(
    job["model"],
    SFTConfig(**settings | job["settings"]),
    train_dataset=Dataset.from_list(records),
    peft_config=LoraConfig(r=job["rank"], lora_alpha=job["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Report()],
)
# Outside the timed epoch, so that what it imports or builds on first use does not count against it.
for batch in islice(trainer.get_train_dataloader(), 2):
    trainer.compute_loss(trainer.model.train(), batch).backward()
trainer.model.zero_grad()
trainer.train()
trainer.model.save_pretrained(f"{job['folder']}/adapter")
