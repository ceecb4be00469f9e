"""What lets other libraries train anyshard's models: peft, and transformers' Trainer."""
