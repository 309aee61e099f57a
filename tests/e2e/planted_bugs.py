"""Bugs for ``pd_conformance`` to catch: wrappers around real SGLang, planted by a plugin."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "PLANTED_BUG"
PD = "disaggregation"
SCHEDULER = "managers.scheduler.Scheduler"
RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
HOST_POOL = "mem_cache.pool_host.mha.MHATokenToKVPoolHost"
BATCH = "disaggregation.decode_schedule_batch_mixin.ScheduleBatchDisaggregationDecodeMixin"


@dataclass(frozen=True)
class Bug:
    scenario: str  # whose check must fail
    target: str
    wrap: object
    configuration: str
    flags: tuple


BUGS = {}
CURES = {}


def bug(scenario, target, configuration="both_caches", flags=(), table=BUGS):
    def add(wrap):
        table[wrap.__name__] = Bug(scenario, target, wrap, configuration, flags)

    return add


def plant(folder, *names):
    """The environment of a run whose engines have these bugs."""
    from splitrig.pdserver._engines.sglang.overlay import write_overlay
    from splitrig.pdserver.seams import Plugin

    write_overlay(
        folder, [Plugin("planted_bug", Path(__file__), {"sglang.srt.plugins": "register"})]
    )
    return {"PYTHONPATH": str(folder), VARIABLE: ",".join(names)}


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for planted in map((BUGS | CURES).get, os.environ[VARIABLE].split(",")):
        HookRegistry.register(f"sglang.srt.{planted.target}", planted.wrap, HookType.AROUND)


@bug("lengths", "disaggregation.mooncake.conn.MooncakeKVSender.send")
def lone_page_of_a_later_chunk_is_another(send, sender, pages, *args, **options):
    return send(
        sender, pages - 1 if sender.curr_idx and len(pages) == 1 else pages, *args, **options
    )


@bug("lengths", "disaggregation.common.staging_buffer.compute_head_slice_params", "tp_2_to_1")
def both_ranks_write_the_first_heads(slices, *args, **options):
    source, count, _, again = slices(*args, **options)
    return source, count, 0, again


@bug("batches", f"{BATCH}.process_prebuilt")
def neighbours_trade_first_tokens(process, batch, *args, **options):
    one, other = batch.reqs[0].output_ids, batch.reqs[-1].output_ids
    one[-1], other[-1] = other[-1], one[-1]
    return process(batch, *args, **options)


@bug("fragments", "disaggregation.common.utils.group_concurrent_contiguous", "overlap")
def gap_in_the_target_ignored(group, source, target):
    runs, rest = group(source, source)[0], iter(target.tolist())
    return runs, [[next(rest) for _ in run] for run in runs]


@bug("prefixes", f"{BATCH}.prepare_for_prebuilt")
def cached_tokens_counted_on_both_sides(prepare, batch):
    prepare(batch)
    for request in batch.reqs:
        request.cached_tokens *= 2


@bug("stops", "managers.schedule_batch.Req._check_str_based_finish")
def stop_string_missed_in_the_first_token(check, request, *args, **options):
    return len(request.output_ids) > 1 and check(request, *args, **options)


@bug("options", "sampling.sampling_params.SamplingParams.normalize")
def min_p_ignored(normalize, params, *args, **options):
    params.min_p = 0.0
    return normalize(params, *args, **options)


@bug("options", f"{SCHEDULER}.handle_generate_request")
def named_logprobs_of_other_tokens(handle, scheduler, request, **options):
    """The same requests show a known fault too, which must not hide this."""
    if request.token_ids_logprob:
        request.token_ids_logprob = request.token_ids_logprob[::-1]
    return handle(scheduler, request, **options)


@bug("sampling", "layers.sampler.sampling_from_probs_torch")
def sampled_colder_than_reported(sample, chances, *args, **options):
    sharper = chances**1.4
    return sample(sharper / sharper.sum(-1, keepdim=True), *args, **options)


@bug("grammars", f"{BATCH}.process_prebuilt")
def grammar_begins_again_on_decode(process, batch, *args, **options):
    grammars = [request.grammar for request in batch.reqs]
    for request in batch.reqs:
        request.grammar = None
    process(batch, *args, **options)
    for request, grammar in zip(batch.reqs, grammars, strict=True):
        request.grammar = grammar


@bug("streaming", "managers.detokenizer_manager.DetokenizerManager._decode_batch_token_id_output")
def stream_loses_letters(decode, manager, batch):
    ends = zip(decode(manager, batch), batch.finished_reasons, strict=True)
    return [text if end else text[:1] for text, end in ends]


@bug(
    "choices", "managers.io_struct.GenerateReqInput._handle_parallel_sampling", flags=["--thorough"]
)
def one_choice_for_several(handle, request):
    if isinstance(request.sampling_params, dict):
        request.sampling_params["n"] = 1
    return handle(request)


@bug("openai", "entrypoints.openai.usage_processor.UsageProcessor.calculate_response_usage")
def first_token_counted_twice(count, *args, **options):
    usage = count(*args, **options)
    usage.completion_tokens += 1
    return usage


@bug("retraction", "mem_cache.memory_pool.MHATokenToKVPool.load_cpu_copy")
def resumed_without_its_last_keys(load, pool, copy, slots, *args, **options):
    load(pool, copy, slots, *args, **options)
    pool.k_buffer[0][slots[-2:]] = 0


@bug("aborts", f"{SCHEDULER}.release_aborted_prefill_waiting_req")
def abort_keeps_its_slot_on_prefill(release, scheduler, request):
    request.metadata_buffer_index = -1
    return release(scheduler, request)


@bug("aborts", f"{SCHEDULER}.abort_request")
def abort_passes_retracted_requests_by(abort, scheduler, message):
    if not (queue := getattr(scheduler, "disagg_decode_prealloc_queue", None)):
        return abort(scheduler, message)
    kept, queue.retracted_queue = queue.retracted_queue, []
    abort(scheduler, message)
    queue.retracted_queue = kept
    return None


@bug("hang_ups", f"{SCHEDULER}.abort_request")
def hang_up_leaks_a_page(abort, scheduler, message):
    scheduler.token_to_kv_pool_allocator.alloc(scheduler.page_size)
    return abort(scheduler, message)


@bug("too_long", f"{SCHEDULER}.handle_generate_request", "decode_cache")
def long_prompt_cut_on_one_side(handle, scheduler, request, **options):
    request.input_ids = request.input_ids[: scheduler.max_req_input_len - 32]
    return handle(scheduler, request, **options)


@bug(
    "updates",
    "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.flush_cache_after_weight_update",
)
def update_keeps_the_cache(_flush, _manager, _request, success, message):
    return success, message


@bug("pauses", f"{SCHEDULER}.pause_generation")
def retracting_pause_keeps_old_kv(pause, scheduler, message):
    message.mode = "in_place"
    return pause(scheduler, message)


def _two_layers_swapped_on_decode(describe, pool):
    addresses, *sizes = describe(pool)
    if "decode" in sys.argv:
        addresses = [addresses[1], addresses[0], *addresses[2:]]
    return addresses, *sizes


@bug("lengths", "mem_cache.memory_pool.MLATokenToKVPool.get_contiguous_buf_infos", "mla")
def latent_layers_swapped(describe, pool):
    return _two_layers_swapped_on_decode(describe, pool)


@bug("lengths", "mem_cache.swa_memory_pool.SWAKVPool.get_state_buf_infos", "window")
def window_layers_swapped(describe, pool):
    return _two_layers_swapped_on_decode(describe, pool)


@bug("lengths", "mem_cache.memory_pool.HybridLinearKVPool.get_state_buf_infos", "hybrid")
def recurrent_layers_swapped(describe, pool):
    return _two_layers_swapped_on_decode(describe, pool)


@bug("lengths", "mem_cache.memory_pool.MHATokenToKVPool.get_contiguous_buf_infos", "fp8_kv")
def fp8_pages_sent_by_half(describe, pool):
    addresses, sizes, page_sizes = describe(pool)
    return addresses, sizes, [size // 2 for size in page_sizes]


@bug("lengths", "disaggregation.common.conn.CommonKVManager.get_mha_kv_ptrs_with_pp", "pipeline")
def stage_writes_its_keys_for_values(pointers, *args, **options):
    keys, values, to_keys, to_values, *rest = pointers(*args, **options)
    return keys, values, to_values, to_keys, *rest


@bug("lengths", "layers.dp_attention.get_dp_local_info", "dp_attention")
def every_rank_takes_the_first_ranks_tokens(locate, *args, **options):
    start, count = locate(*args, **options)
    return start * 0, count


@bug("lengths", "speculative.eagle_utils.verify_tree_greedy_func", "mtp_dp_attention")
def every_draft_is_accepted(verify, **tables):
    tables["target_predict"][:, :-1] = tables["candidates"][:, 1:]
    return verify(**tables)


def _layer_1_stays_behind(load, host, pool, host_slots, slots, layer, *args, **options):
    return None if layer == 1 else load(host, pool, host_slots, slots, layer, *args, **options)


@bug("evictions", f"{HOST_POOL}.load_to_device_per_layer", "hicache")
def evicted_layer_is_not_loaded(*args, **options):
    return _layer_1_stays_behind(*args, **options)


@bug("retraction", f"{HOST_POOL}.load_to_device_per_layer", "host_retraction")
def retracted_layer_is_not_loaded(*args, **options):
    return _layer_1_stays_behind(*args, **options)


@bug("adapters", f"{SCHEDULER}.handle_generate_request", "lora")
def prefill_ignores_the_adapter(handle, scheduler, request, **options):
    if "prefill" in sys.argv:
        request.lora_id = None
    return handle(scheduler, request, **options)


@bug("images", "managers.schedule_batch.Req.extend_image_inputs", "vision")
def decode_counts_an_images_tokens_as_positions(extend, request, inputs):
    inputs.mrope_position_delta = inputs.mrope_position_delta * 0
    return extend(request, inputs)


@bug(
    "images", "models.qwen3_vl.Qwen3VLForConditionalGeneration.get_image_feature", "vision_encoder"
)
def encoder_reverses_an_images_rows(encode, *args, **options):
    return encode(*args, **options).flip(0)


@bug("routed_experts", "state_capturer.base.BaseTopkCapturer.get_topk", "experts")
def experts_are_a_token_late(gather, *args, **options):
    return gather(*args, **options).roll(1, 0)


@bug("hidden_states", f"{RESULTS}._append_decode_hidden_states", "parsers")
def hidden_states_are_the_first_requests(append, **options):
    return append(**{**options, "start": 0})


@bug("parsers", f"{RESULTS}._maybe_update_reasoning_tokens", "parsers")
def prefills_token_is_not_counted_as_reasoning(count, processor, request, token):
    return count(processor, request, token) if len(request.output_ids) > 1 else None


@bug("gateways", "managers.tokenizer_manager.TokenizerManager.generate_request")
def responses_lose_their_prompts_end(generate, manager, request, *args, **options):
    if str(request.rid).startswith("resp_"):
        request.input_ids = request.input_ids[:-1]
    return generate(manager, request, *args, **options)


@bug("lone_aborts", f"{PD}.common.conn.CommonKVReceiver.ensure_abort_notified")
def decode_keeps_its_abort_to_itself(_notify, _receiver, **_options):
    return None


@bug("storms", f"{SCHEDULER}.abort_request", "tp_1_to_2")
def second_rank_misses_aborts(abort, scheduler, message):
    return None if scheduler.tp_group.rank_in_group else abort(scheduler, message)


@bug("writes", f"{PD}.common.conn.CommonKVManager.is_abort_release_safe")
def pages_are_freed_before_the_ack(_is_safe, *_args):
    return True


@bug("writes", f"{PD}.mooncake.conn.MooncakeKVManager.maybe_send_extra", "hybrid")
def failed_state_counts_as_sent(send, *args, **options):
    return send(*args, **options) * 0


@bug("writes", f"{PD}.common.conn.CommonKVManager.note_abort_ack", "other_backend")
def acks_are_ignored(_note, *_args):
    return None


@bug("messages", f"{PD}.common.conn.CommonKVReceiver._check_waiting_timeout")
def decode_never_times_out(_check, _receiver):
    return None


@bug("kills", f"{PD}.common.conn.CommonKVReceiver.invalidate_cached_bootstrap_infos")
def replaced_prefill_is_never_looked_up_again(_forget, _receiver):
    return None


@bug("optimism", f"{SCHEDULER}.optimistic_release_and_requeue", "optimistic")
def prefill_that_gave_up_keeps_its_token(give_up, scheduler, request):
    give_up(scheduler, request)
    request.output_ids.append(7)


@bug("switches", f"{PD}.role_switch._release_prefix_cache_for_role_switch", "role_switch")
def switch_frees_pages_that_its_cache_keeps(_release, scheduler):
    scheduler.token_to_kv_pool_allocator.clear()


@bug("checksums", f"{SCHEDULER}._verify_kv_checksums", "checksums")
def checksums_are_not_compared(_verify, _scheduler, _batch):
    return None


@bug("kv_events", f"{PD}.kv_events.ZmqEventPublisher.publish", "hicache")
def evictions_are_not_announced(publish, publisher, batch):
    batch.events = [event for event in batch.events if type(event).__name__ != "BlockRemoved"]
    return publish(publisher, batch)


@bug("lengths", f"{PD}.common.staging_buffer.compute_staging_layout", "staging")
def both_ranks_stage_at_one_offset(lay_out, *args):
    writers, sizes, total = lay_out(*args)
    return writers, [0] * len(sizes), total


@bug("lengths", f"{PD}.common.conn.CommonKVReceiver._clear")
def decode_remembers_every_room(clear, receiver):
    clear(receiver)
    receiver.kv_mgr.prefill_response_tracker[receiver.bootstrap_room] = set()


@bug("lengths", f"{PD}.common.conn.CommonKVManager.check_peer_aux_buffer_count")
def right_peer_is_logged_as_wrong(check, manager, peer, count):
    return check(manager, peer, count + 1)


@bug("lengths", f"{PD}.mooncake.conn.MooncakeKVManager._registerable_regions")
def prefill_does_not_register_its_first_keys(regions, manager):
    return regions(manager)["prefill" in sys.argv :]


@bug("known_faults", f"{SCHEDULER}.update_running_batch", "hybrid_overlap", table=CURES)
def finish_the_step_before_retracting(update, scheduler, batch):
    if scheduler.result_queue and not batch.check_decode_mem():
        scheduler.process_batch_result(*scheduler.result_queue.popleft())
        scheduler.last_batch = None
    return update(scheduler, batch)
