"""The operators that were found right. `benchmarks/operators.py --write` makes this file."""

_NAMES = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward _addmm_activation _amp_foreach_non_finite_check_and_unscale
    _amp_update_scale _batch_norm_with_update _cdist_backward _cdist_forward _embedding_bag
    _embedding_bag_backward _embedding_bag_per_sample_weights_backward _foreach_abs _foreach_acos
    _foreach_add _foreach_addcdiv _foreach_addcmul _foreach_asin _foreach_atan _foreach_ceil
    _foreach_clamp_max _foreach_clamp_min _foreach_clone _foreach_copy _foreach_cos _foreach_cosh
    _foreach_div _foreach_erf _foreach_erfc _foreach_exp _foreach_expm1 _foreach_floor _foreach_frac
    _foreach_lerp _foreach_lgamma _foreach_log _foreach_log10 _foreach_log1p _foreach_log2
    _foreach_max _foreach_maximum _foreach_minimum _foreach_mul _foreach_neg _foreach_norm
    _foreach_pow _foreach_reciprocal _foreach_round _foreach_rsqrt _foreach_sigmoid _foreach_sign
    _foreach_sin _foreach_sinh _foreach_sqrt _foreach_sub _foreach_tan _foreach_tanh _foreach_trunc
    _fused_adam _fused_adamw _fused_rms_norm _fused_rms_norm_backward _fused_sgd _log_softmax
    _log_softmax_backward_data _pdist_backward _pdist_forward _prelu_kernel _prelu_kernel_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward _softmax
    _softmax_backward_data _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl _to_copy _unsafe_index _unsafe_index_put _unsafe_view
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_nearest_exact1d
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d _upsample_nearest_exact3d_backward _weight_norm_interface
    _weight_norm_interface_backward abs acos acosh adaptive_max_pool2d adaptive_max_pool2d_backward
    adaptive_max_pool3d adaptive_max_pool3d_backward add addbmm addcdiv addcmul addmm addmv addr
    alias_copy all amax amin aminmax angle any arange argmax argmin as_strided_copy
    as_strided_scatter asin asinh atan atan2 atanh avg_pool2d avg_pool2d_backward avg_pool3d
    avg_pool3d_backward baddbmm batch_norm_backward bernoulli binary_cross_entropy
    binary_cross_entropy_backward bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor block_diag bmm bucketize cat cauchy ceil celu channel_shuffle
    clamp clamp_max clamp_min clone col2im complex constant_pad_nd copy copysign cos cosh
    count_nonzero cummax cummin cumprod cumsum deg2rad diag_embed diagonal_backward diagonal_copy
    diagonal_scatter digamma div dot elu elu_backward embedding embedding_dense_backward empty
    empty_like empty_permuted empty_strided eq erf erfc erfinv exp exp2 expand_copy expm1
    exponential eye fill flip floor floor_divide fmax fmin fmod frac fractional_max_pool2d
    fractional_max_pool2d_backward fractional_max_pool3d fractional_max_pool3d_backward frexp full
    full_like gather gcd ge gelu gelu_backward geometric glu glu_backward grid_sampler_2d
    grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward gt hardshrink
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward hash_tensor heaviside histc huber_loss huber_loss_backward hypot i0 igamma
    igammac im2col index index_add index_copy index_fill index_put index_reduce index_select isin
    isnan isneginf isposinf kthvalue lcm le leaky_relu leaky_relu_backward lerp lgamma linalg_cross
    linalg_vector_norm linspace log log10 log1p log2 log_normal log_sigmoid_backward
    log_sigmoid_forward logaddexp logaddexp2 logcumsumexp logical_and logical_not logical_or
    logical_xor logit logit_backward logspace lt masked_fill masked_scatter max
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward max_unpool2d max_unpool3d maximum mean median min minimum mish
    mish_backward mm mode mse_loss mse_loss_backward mul multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_backward multilabel_margin_loss_forward
    multinomial mv nan_to_num nansum narrow_copy native_batch_norm native_batch_norm_backward
    native_dropout native_dropout_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward ne neg new_empty new_empty_strided new_full
    new_ones new_zeros nextafter nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward norm normal ones ones_like permute_copy pixel_shuffle pixel_unshuffle polar
    polygamma pow prod put rad2deg rand randint randint_like randn randn_like randperm reciprocal
    reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward
    reflection_pad3d reflection_pad3d_backward relu remainder repeat replication_pad1d
    replication_pad1d_backward replication_pad2d replication_pad2d_backward replication_pad3d
    replication_pad3d_backward resize resize_as roll rot90 round rrelu_with_noise
    rrelu_with_noise_backward rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce
    searchsorted select_backward select_scatter sgn sigmoid sigmoid_backward sign signbit silu
    silu_backward sin sinc sinh slice_backward slice_scatter smooth_l1_loss smooth_l1_loss_backward
    softplus softplus_backward softshrink softshrink_backward sort special_airy_ai special_bessel_j0
    special_bessel_j1 special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t
    special_chebyshev_polynomial_u special_chebyshev_polynomial_v special_chebyshev_polynomial_w
    special_entr special_erfcx special_hermite_polynomial_h special_hermite_polynomial_he
    special_i0e special_i1 special_i1e special_laguerre_polynomial_l special_legendre_polynomial_p
    special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1
    special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
    special_spherical_bessel_j0 special_xlog1py special_zeta split_with_sizes_copy sqrt squeeze
    squeeze_copy stack std std_mean sub sum t_copy take tan tanh tanh_backward threshold
    threshold_backward topk transpose transpose_copy tril tril_indices triu triu_indices trunc
    unbind_copy unfold_backward unfold_copy uniform unsafe_split unsqueeze unsqueeze_copy
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward
    upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward
    upsample_trilinear3d upsample_trilinear3d_backward var var_mean vdot view_copy where xlogy zero
    zeros zeros_like
"""
CHECKED = frozenset(_NAMES.split())
