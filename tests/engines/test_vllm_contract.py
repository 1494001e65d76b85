"""What we rely on in each name that we take from vLLM, so that an upgrade that changes one says which.

The names are found in the package's source, so one that is not described here fails the test.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import omni_serve
from omni_serve.engines.vllm_compat import cpu

pytestmark = pytest.mark.engine

# For each name, the members that we call, override or read, as tests/support/vllm_probe.py checks them:
#   "a b"          the attributes, fields or methods a and b exist;
#   "f(a, b, c=)"  the first parameters of f are a and b, and it takes the keyword c;
#   "(a, b, c=)"   likewise for the name itself, which is a function or a class.
CONTRACT = {
    # Starting an engine.
    "vllm.EngineArgs": [
        "(model=, load_format=, additional_config=, worker_extension_cls=, skip_tokenizer_init=, enable_prompt_embeds=,"
        " block_size=, kv_cache_memory_bytes=, async_scheduling=, distributed_executor_backend=, disable_log_stats=,"
        " dtype=, max_model_len=, max_num_seqs=, max_num_batched_tokens=, gpu_memory_utilization=,"
        " enable_prefix_caching=, enforce_eager=, compilation_config=, kernel_config=, attention_backend=,"
        " mm_encoder_attn_backend=, moe_backend=, gdn_prefill_backend=)",
        "create_engine_config()",
    ],
    "vllm.platforms.current_platform": ["get_device_capability()"],
    "vllm.ModelRegistry": ["register_model(model_arch, model_cls)"],
    "vllm.SamplingParams": [
        "n ignore_eos max_tokens detokenize output_kind extra_args structured_outputs logprob_token_ids",
        "verify(model_config, speculative_config, structured_outputs_config, tokenizer)",
    ],
    "vllm.config.VllmConfig": ["additional_config cache_config compilation_config parallel_config scheduler_config"],
    "vllm.config.CUDAGraphMode": ["FULL FULL_DECODE_ONLY"],
    "vllm.model_executor.model_loader.register_model_loader": ["(load_format)"],
    "vllm.model_executor.model_loader.base_loader.BaseModelLoader": [
        "download_model(model_config)",
        "load_weights(model, model_config)",
    ],
    "vllm.v1.engine.core.EngineCore": ["(vllm_config, executor_class, collect_stats=)", "model_executor scheduler"],
    "vllm.v1.executor.Executor": ["get_class(vllm_config)", "collective_rpc(method, args=)"],
    # Scheduling.
    "vllm.v1.core.kv_cache_manager.KVCacheManager": [
        "usage block_pool",
        "get_computed_blocks(request)",
        "allocate_slots(request, num_new_tokens, num_new_computed_tokens=, new_computed_blocks=,"
        " num_lookahead_tokens=)",
        "cache_blocks(request, num_computed_tokens)",
        "get_block_ids(request_id)",
        "free(request)",
    ],
    "vllm.v1.core.sched.output.NewRequestData": [
        "from_request(request, block_ids, prefill_token_ids)",
        "req_id block_ids prompt_len num_computed_tokens prefill_token_ids mm_features sampling_params",
    ],
    "vllm.v1.core.sched.output.SchedulerOutput": [
        "make_empty()",
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens finished_req_ids",
    ],
    "vllm.v1.request.Request": [
        "(request_id=, prompt_token_ids=, sampling_params=, pooling_params=, block_hashes=)",
        "num_computed_tokens num_preemptions num_prompt_tokens num_output_tokens num_tokens priority prefill_token_ids",
        "append_output_token_ids(token_ids)",
    ],
    # The model runner.
    "vllm.v1.worker.gpu_worker.Worker": [
        "execute_model(scheduler_output)",
        "sample_tokens(grammar_output)",
        "model_runner parallel_config",
    ],
    "vllm.v1.worker.gpu.async_utils.AsyncOutput": ["sampler_output"],
    "vllm.v1.worker.gpu.input_batch.InputBatch": [
        "req_ids num_reqs num_tokens num_tokens_after_padding num_scheduled_tokens",
        "idx_mapping_np query_start_loc_np num_computed_tokens_np is_prefilling_np prefill_len_np",
    ],
    "vllm.v1.worker.gpu.model_states.default.DefaultModelState": [
        "model vllm_config device dtype max_num_reqs max_num_tokens max_model_len",
        "inputs_embeds inputs_embeds_size prompt_embeds_state",
        "add_request(req_index, new_req_data)",
        "remove_request(req_id)",
        "prepare_inputs_embeds(scheduled_encoder_inputs, input_batch, req_states)",
        "prepare_inputs(input_batch, req_states)",
        "prepare_dummy_inputs(num_reqs, num_tokens)",
        "prepare_attn(input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, kv_cache_config)",
        "compute_sample_logits(hidden_states)",
        "custom_sampler(sampler)",
        "dummy_sampler_run(sampler, hidden_states)",
    ],
    "vllm.v1.worker.gpu.sample.output.SamplerOutput": [
        "(sampled_token_ids=, logprobs_tensors=, num_nans=, num_sampled=, num_rejected=)"
    ],
    # Attention.
    "vllm.forward_context.get_forward_context": ["()"],
    "vllm.model_executor.layers.attention.Attention": [
        "(num_heads=, head_size=, scale=, num_kv_heads=, cache_config=, prefix=, attn_backend=)",
        "forward(query, key, value)",
        "kv_cache layer_name",
    ],
    "vllm.v1.attention.backend.AttentionBackend": [
        "get_name get_supported_kernel_block_sizes get_impl_cls get_builder_cls"
    ],
    "vllm.v1.attention.backend.AttentionCGSupport": ["ALWAYS"],
    "vllm.v1.attention.backend.AttentionImpl": [
        "(num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap)",
        "forward(layer, query, key, value, kv_cache, attn_metadata, output)",
    ],
    "vllm.v1.attention.backend.AttentionMetadataBuilder": [
        "_cudagraph_support",
        "build(common_prefix_len, common_attn_metadata, fast_build)",
    ],
    "vllm.v1.attention.backend.CommonAttentionMetadata": [
        "query_start_loc seq_lens num_reqs block_table_tensor causal"
    ],
    "vllm.v1.attention.backend.MultipleOf": ["(base)"],
    # The LLM engine.
    "vllm.AsyncEngineArgs": [
        "(served_model_name=, tensor_parallel_size=, seed=, reasoning_parser=, model_class_overrides=,"
        " limit_mm_per_prompt=, mm_processor_kwargs=, skip_mm_profiling=, mm_processor_cache_gb=, logits_processors=,"
        " generation_config=, media_io_kwargs=)",
        "create_engine_config()",
    ],
    "vllm.v1.engine.async_llm.AsyncLLM": [
        "from_vllm_config(vllm_config, stat_loggers=)",
        "generate(prompt, sampling_params, request_id)",
        "collective_rpc(method, args=)",
        "errored model_config renderer",
    ],
    "vllm.v1.metrics.loggers.StatLoggerBase": ["record(scheduler_stats, iteration_stats)", "log_engine_initialized()"],
    "vllm.sampling_params.RequestOutputKind": ["FINAL_ONLY"],
    "vllm.entrypoints.openai.chat_completion.protocol.ChatCompletionRequest": [
        "model_validate model messages stream return_token_ids vllm_xargs tools",
        "to_sampling_params(max_tokens, default_sampling_params)",
    ],
    "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat": [
        "(engine_client, models, response_role, online_renderer=, enable_prompt_tokens_details=, request_logger=,"
        " chat_template=, chat_template_content_format=, enable_auto_tools=, tool_parser=, reasoning_parser=)",
        "create_chat_completion(request)",
        "_get_top_logprobs(logprobs)",
        "parser_cls",
    ],
    "vllm.logprobs.Logprob": ["logprob"],
    "vllm.entrypoints.openai.models.protocol.BaseModelPath": ["(name, model_path)"],
    "vllm.entrypoints.openai.models.serving.OpenAIServingModels": ["(engine_client, base_model_paths)"],
    "vllm.entrypoints.serve.engine.protocol.ErrorResponse": ["error model_dump"],
    "vllm.entrypoints.serve.exception_handling.error_response.create_error_response": ["(message)"],
    "vllm.renderers.chat_utils.load_chat_template": ["(chat_template)"],
    "vllm.renderers.online_renderer.OnlineRenderer": [
        "(model_config, renderer, request_logger=, chat_template=, chat_template_content_format=, enable_auto_tools=,"
        " tool_parser=, reasoning_parser=, trust_request_mm_kwargs=)"
    ],
    "vllm.model_executor.models.qwen3_omni_moe_thinker.Qwen3OmniMoeThinkerForConditionalGeneration": [
        "(vllm_config=, prefix=)",
        "forward(input_ids, positions)",
        "load_weights(weights)",
        "embed_input_ids(input_ids, multimodal_embeddings, is_multimodal=)",
        "get_mrope_input_positions(input_tokens, mm_features)",
        "set_aux_hidden_state_layers(layers)",
        "_clear_deepstack_input_embeds(num_tokens)",
    ],
    "vllm.model_executor.models.qwen3_omni_moe_thinker.Qwen3OmniMoeThinkerProcessingInfo": [
        "get_mm_max_tokens_per_item(seq_len, mm_counts)"
    ],
    "vllm.model_executor.models.qwen3_omni_moe_thinker.Qwen3OmniMoeThinkerMultiModalProcessor": ["(info)"],
    "vllm.model_executor.models.qwen3_omni_moe_thinker.Qwen3OmniMoeThinkerDummyInputsBuilder": ["get_dummy_text"],
    "vllm.model_executor.models.qwen2_5_omni_thinker.Qwen2_5OmniThinkerForConditionalGeneration": [
        "(vllm_config=, prefix=)",
        "forward(input_ids, positions)",
        "load_weights(weights)",
        "embed_input_ids(input_ids, multimodal_embeddings, is_multimodal=)",
        "get_mrope_input_positions(input_tokens, mm_features)",
        "iter_mm_features(mm_features)",
    ],
    "vllm.model_executor.models.qwen2_5_omni_thinker.Qwen2_5OmniThinkerProcessingInfo": [
        "get_mm_max_tokens_per_item(seq_len, mm_counts)",
        "get_feature_extractor()",
    ],
    "vllm.model_executor.models.qwen2_5_omni_thinker.Qwen2_5OmniThinkerMultiModalProcessor": [
        "(info)",
        "_get_hf_mm_inputs(mm_items, hf_kwargs)",
    ],
    "vllm.model_executor.models.qwen2_5_omni_thinker.Qwen2_5OmniThinkerDummyInputsBuilder": ["get_dummy_text"],
    "vllm.multimodal.MULTIMODAL_REGISTRY": ["register_processor(processor, info=, dummy_inputs=)"],
    "vllm.model_executor.models.minicpmo.MiniCPMO4_5": [
        "(vllm_config=, prefix=)",
        "hf_to_vllm_mapper embed_multimodal",
        "forward(input_ids, positions)",
        "get_vision_hidden_states(data)",
        "get_audio_hidden_states(data)",
    ],
    "vllm.model_executor.models.minicpmo.MultiModalProjector": ["(in_dim, out_dim)"],
    # Multimodal models and processors of our own.
    "vllm.model_executor.models.interfaces.SupportsMultiModal": ["_mark_tower_model _mark_language_model"],
    "vllm.model_executor.models.utils.AutoWeightsLoader": ["(module)", "load_weights(weights, mapper=)"],
    "vllm.model_executor.models.utils.WeightsMapper": ["(orig_to_new_prefix=)"],
    "vllm.model_executor.models.utils.init_vllm_registered_model": [
        "(vllm_config=, hf_config=, prefix=, architectures=)"
    ],
    "vllm.model_executor.models.utils.maybe_prefix": ["(prefix, name)"],
    "vllm.multimodal.inputs.MultiModalFieldConfig": ["batched(modality, keep_on_cpu=)"],
    "vllm.multimodal.parse.MultiModalDataParser": ["(target_sr=, target_channels=)"],
    "vllm.multimodal.processing.BaseDummyInputsBuilder": [
        "get_dummy_text(mm_counts)",
        "get_dummy_mm_data(seq_len, mm_counts, mm_options)",
        "_get_dummy_audios(length=, num_audios=)",
        "_get_dummy_images(width=, height=, num_images=)",
    ],
    "vllm.multimodal.processing.BaseMultiModalProcessor": [
        "_call_hf_processor(hf_data, hf_kwargs)",
        "_get_mm_fields_config(hf_inputs, hf_processor_mm_kwargs)",
        "_get_prompt_updates(mm_items, hf_processor_mm_kwargs, out_mm_kwargs)",
    ],
    "vllm.multimodal.processing.BaseProcessingInfo": [
        "get_hf_config get_tokenizer get_data_parser get_supported_mm_limits",
        "get_mm_max_tokens_per_item(seq_len, mm_counts)",
    ],
    "vllm.multimodal.processing.PromptReplacement": ["(modality=, target=, replacement=)"],
    "vllm.multimodal.processing.PromptUpdateDetails": ["select_token_id(seq, embed_token_id)"],
    # Whisper.
    "vllm.distributed.tensor_model_parallel_all_gather": ["(input_)"],
    "vllm.model_executor.models.whisper.WhisperForConditionalGeneration": ["(vllm_config=, prefix=)", "config model"],
    "vllm.model_executor.models.whisper.WhisperDummyInputsBuilder": ["get_dummy_text"],
    "vllm.model_executor.models.whisper.WhisperMultiModalProcessor": ["_call_hf_processor(hf_data, hf_kwargs)"],
    "vllm.model_executor.models.whisper.WhisperProcessingInfo": ["get_feature_extractor()"],
    "vllm.v1.worker.gpu.model_states.encoder_decoder.EncoderDecoderModelState": [
        "model max_num_reqs",
        "add_request(req_index, new_req_data)",
        "remove_request(req_id)",
        "prepare_inputs_embeds(scheduled_encoder_inputs, input_batch)",
        "compute_sample_logits(hidden_states)",
    ],
    "vllm.v1.worker.gpu.sample.logits_processor.interface.LogitsProcessor": [
        "(vllm_config, req_states)",
        "add_request(req_idx, sampling_params)",
        "apply(logits, ctx)",
    ],
    # Trying a grammar.
    **{
        f"vllm.v1.structured_output.backend_{name.lower()}.{name}Backend": [
            "(vllm_config, tokenizer=, vocab_size=)",
            "compile_grammar(request_type, grammar_spec)",
        ]
        for name in ("Xgrammar", "Guidance", "Outlines")
    },
    "vllm.v1.structured_output.request.get_structured_output_key": ["(params)"],
    "vllm.v1.structured_output.utils.allocate_token_bitmask": ["(num_rows, vocab_size)"],
    # The CPU platform.
    "vllm.platforms.cpu.CpuPlatform": [
        "import_kernels()",
        "register_triton_kernel_overrides()",
        "get_attn_backend_cls",
        "check_and_update_config(vllm_config)",
    ],
    "vllm.v1.worker.cpu_worker.CPUWorker": [
        "(vllm_config, local_rank, rank, distributed_init_method)",
        "load_model get_model",
    ],
    "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend": [
        "get_name get_supported_kernel_block_sizes get_impl_cls get_builder_cls"
    ],
    "vllm.model_executor.custom_op.CustomOp": ["register_oot(name=)"],
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.UnquantizedFusedMoEMethod": [
        "is_monolithic",
        "process_weights_after_loading(layer)",
        "apply(layer, x, topk_weights, topk_ids)",
    ],
    "vllm.triton_utils.dispatcher.register_kernels": ["(overrides)"],
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p_pytorch": ["(logits, k, p)"],
    "vllm.v1.sample.ops.topk_topp_triton._topk_topp_kernel": ["(LOGITS=, K=, P=)"],
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": [
        "(logits_ptr=, expanded_idx_mapping_ptr=, temp_ptr=, seeds_ptr=, pos_ptr=, local_max_ptr=, local_argmax_ptr=,"
        " APPLY_TEMPERATURE=)"
    ],
    # The kernels that our versions are run against below, which checks their parameters.
    **{
        f"vllm.v1.worker.gpu.{module}._{kernel}_kernel": ["()"]
        for module, kernels in {
            "input_batch": "prepare_prefill_inputs prepare_pos_seq_lens combine_sampled_and_draft_tokens"
            " get_num_sampled_and_rejected post_update",
            "block_table": "gather_block_tables compute_slot_mappings",
            "buffer_utils": "apply_write",
            "sample.gumbel": "temperature gumbel_combine",
            "sample.logprob": "topk_log_softmax ranks fill_logprob_token_ids",
        }.items()
        for kernel in kernels.split()
    },
}
REACHED_THROUGH_OTHERS = {
    "vllm.model_executor.models.qwen3_omni_moe_thinker.Qwen3OmniMoeAudioEncoder": ["conv_chunksize"],
    "vllm.model_executor.models.whisper.WhisperModel": ["decoder"],
    "vllm.model_executor.models.whisper.WhisperDecoderLayer": ["encoder_attn"],
    "vllm.model_executor.models.whisper.WhisperCrossAttention": ["attn"],
    "vllm.v1.worker.gpu.sample.logits_processor.interface.LogitsContext": ["idx_mapping_np seq_lens_upper_bound_np"],
    "vllm.v1.worker.gpu.sample.logits_processor.interface.LogitsProcRequestState": ["device vocab_size"],
    "vllm.model_executor.layers.utils.cpu_unquantized_gemm": ["(layer, x, weight, bias)"],  # It calls `cpu_linear`.
    "vllm.parser.abstract_parser.Parser": ["adjust_request(request)"],
    "vllm.sampling_params.StructuredOutputsParams": ["_backend"],
    "vllm.v1.attention.backends.registry.AttentionBackendEnum": ["TRITON_ATTN TRITON_MLA TORCH_SDPA"],
    "vllm.v1.structured_output.backend_types.StructuredOutputGrammar": ["fill_bitmask accept_tokens is_terminated"],
    "vllm.config.ModelConfig": ["max_model_len", "get_diff_sampling_param()"],
    "vllm.forward_context.ForwardContext": ["attn_metadata slot_mapping"],
    "vllm.v1.core.block_pool.BlockPool": ["get_num_free_blocks()"],
    "vllm.v1.core.kv_cache_manager.KVCacheBlocks": ["get_block_ids()"],
    "vllm.v1.core.sched.output.CachedRequestData": ["req_ids new_block_ids num_computed_tokens num_output_tokens"],
    "vllm.v1.core.sched.scheduler.Scheduler": ["kv_cache_manager"],
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": ["model_state execute_model_state"],
    "vllm.v1.worker.gpu.model_runner.ExecuteModelState": ["hidden_states"],
}
"""Classes that we never import, but whose instances vLLM hands us."""
ENTRY_POINT_GROUPS = {"vllm.platform_plugins"}
IMPOSSIBLE = {
    "vllm.v1.request.NoSuchClass": ["()"],
    "vllm.v1.core.single_type_kv_cache_manager.FullAttentionManager": ["no_such_field", "free(wrong)", "free(wrong=)"],
}


def vllm_names(source):
    """The dotted names that a module imports from vLLM, or spells out in a string to resolve later."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Constant) and re.fullmatch(r"vllm([.:]\w+)+", str(node.value)):
            names.add(node.value.replace(":", "."))
    return {name for name in names if name.partition(".")[0] == "vllm"} - ENTRY_POINT_GROUPS


def test_every_way_of_naming_vllm_is_found():
    source = """
import vllm, vllm.envs as envs, vllm_other
from vllm.a import B as C, D
def late():
    from vllm import E
    return resolve_name("vllm.f:G"), "vllm"
"""
    assert vllm_names(source) == {"vllm", "vllm.envs", "vllm.a.B", "vllm.a.D", "vllm.E", "vllm.f.G"}


def test_the_contract_has_exactly_the_names_that_the_package_uses():
    sources = [path.read_text() for path in Path(omni_serve.__file__).parent.rglob("*.py")]
    assert set().union(*map(vllm_names, sources)) == {name for name, members in CONTRACT.items() if members}


def run_on_the_cpu_platform(module, given=None):
    """The JSON that a module prints. vLLM chooses its platform at import, so it gets a process."""
    environment = os.environ | {
        cpu.SWITCH: "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    command = [sys.executable, "-m", module]
    root = Path(__file__).parents[2]
    output = subprocess.check_output(command, input=json.dumps(given), env=environment, cwd=root, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def unmet():
    """By name, the expectations that vLLM does not meet."""
    return run_on_the_cpu_platform("tests.support.vllm_probe", CONTRACT | REACHED_THROUGH_OTHERS | IMPOSSIBLE)


@pytest.mark.parametrize("name", CONTRACT | REACHED_THROUGH_OTHERS)
def test_vllm_has_what_we_rely_on(unmet, name):
    assert unmet[name] == []


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_the_probe_notices_what_is_missing(unmet, name):
    assert len(unmet[name]) == len(IMPOSSIBLE[name])


def test_our_versions_of_vllms_kernels_write_what_the_kernels_do():
    differences = run_on_the_cpu_platform("tests.support.cpu_kernels")
    assert differences == {
        kernel: [] for kernel, members in CONTRACT.items() if "_kernel" in kernel and members == ["()"]
    }
