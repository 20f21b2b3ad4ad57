# NeMo-Aligner's keys that no config class declares. {dataset} is each of dataset_blocks.
dataset_blocks: [model.data.train_ds, model.data.validation_ds, data.data]

# The accepted values of keys whose other values select an unsupported feature.
supported_values:
  model.context_parallel_size: [1]
  model.expert_model_parallel_size: [1]
  model.virtual_pipeline_model_parallel_size: [null, 1]
  model.fp8: [false, null]
  model.hidden_dropout: [0]
  model.attention_dropout: [0]
  model.ffn_dropout: [0]
  model.optim.name: [distributed_fused_adam, fused_adam, mcore_distributed_optim, adamw]
  model.optim.sched.name: [CosineAnnealing]
  model.peft.lora_tuning.row_init_method: [zero]
  model.peft.lora_tuning.weight_tying: [false]
  model.peft.lora_tuning.position_embedding_strategy: [null]
  model.peft.restore_from_ckpt.checkpoint_dir: [null]
  model.peft.restore_from_ckpt.checkpoint_name: [null]
  model.regression.merge_attributes: [false]  # in train_reward_model; the servers have the key
  model.regression.attribute_weights: [null]
  model.seq_len_interpolation_factor: [null]
  model.output_sequence: [true in a critic and false in a reward model]
  model.resume_from_checkpoint: [null]
  model.use_avg_pool: [false]
  model.data.append_eod: [false]  # in commands without the key
  model.data.apply_ftfy: [false]
  model.data.data_impl: [jsonl, json, chunked_jsonl]
  model.data.reset_position_ids: [false]
  model.data.reset_attention_mask: [false]
  model.data.eod_mask_loss: [false]
  model.data.train_ds.drop_last: [true]
  "{dataset}.packed_sequence": [false]
  "{dataset}.add_sep": [false]
  "{dataset}.min_seq_length": [1]

# Alternative names. Each maps to the first of its patterns that matches a key of the command.
aliases:
  model.loss_func: [model.regression.loss_func]
  model.loss_mask_val: [model.regression.loss_mask_val]
  model.forward_mbs: [model*forward_micro_batch_size, "*validation_ds.micro_batch_size", model.micro_batch_size]

# Lightning's copies of other keys.
duplicates:
  trainer.max_steps: trainer.*.max_steps
  trainer.max_epochs: trainer.*.max_epochs
  model.precision: trainer.precision
  precision: trainer.precision

# Keys that tune NeMo's, Lightning's or TensorRT-LLM's internals, as fnmatch patterns.
unused: |
  trainer*.trt_llm.* model.*.trt_llm.* trainer.*.batch_iterator.* trainer.*.rollout_batch_seq_length
  remote_rm.pad_to_length remote_critic_rm.pad_to_length
  inference.strip_sequence_length_to_multiple trainer.ppo.strip_sequence_length_to_multiple
  trainer.ppo.inference_micro_batch_size inference.inference_micro_batch_size
  inference.micro_batch_size model.ppo.combine_rm_and_critic_server
  *sampling_params.all_probs *sampling_params.compute_logprob
  trainer.logger trainer.enable_checkpointing trainer.use_distributed_sampler trainer.rm.val_random_sampler
  *callback_params.filename *callback_params.always_save_nemo
  *callback_params.model_parallel_size *callback_params.save_best_model
  model.tokenizer.library model.tokenizer.use_fast
  model.mcore_gpt model.megatron_amp_O2 model.use_flash_attention model.dist_ckpt_format
  model.force_head_dtype model.optim.bucket_cap_mb model.optim.overlap_grad_sync model.optim.contiguous_grad_buffer
  model.data.num_workers model.data.splits_string model.data.skip_warmup
  model.data.dataloader_type model.data.seq_length data.sample name trainer.max_epochs model.overwrite_base_config.*
  model.micro_batch_size model.global_batch_size model.ub_tp_comm_overlap_cfg*
  model.activations_checkpoint_granularity model.activations_checkpoint_method
  model.activations_checkpoint_num_layers model.activations_checkpoint_layers_per_pipeline
  model.data.validation_drop_last model.max_position_embeddings
  model.sync_batch_comm model.gradient_as_bucket_view
  model.answer_only_loss model.steerlm2.*micro_batch_size model.reward_model_type model.data.n_examples_per_chunk*
  model.data.pad_length_to_multiple_of data.num_workers data.dataloader_type
  model.data.index_mapping_dir
  model.save_nemo_on_validation_end model.enable_nge trainer.*.model_gbs trainer.*.model_mbs trainer.*.trt_model_dir
  {dataset}.hf_dataset {dataset}.index_mapping_dir {dataset}.memmap_workers {dataset}.output_original_text
  {dataset}.shuffle {dataset}.drop_last {dataset}.truncation_field {dataset}.truncation_method
