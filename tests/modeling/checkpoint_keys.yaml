# The model's checkpoint keys, as <part>/<layer>/<variable>, and how each variable trains:
#   frozen    not at all
#   backbone  at backbone_learning_rate_factor times the learning rate
#   muon      with Muon if muon_rate_factor is set, and then with the slot `m` but no `v`
#   default   with the configured optimizer
#   +decay    with weight decay, under the default exclude_from_weight_decay
# Stored checkpoints depend on every line. The layer "." is the part itself.

mask-full:
  backbone: &mask-full-backbone
    stages/0/conv: {conv1.Skernel: frozen, conv1.Sscale: frozen, conv1.Sshift: frozen}
    stages/1/blocks/0/branch/0: {layer1..0..conv1.Skernel: backbone, layer1..0..conv1.Sscale: frozen, layer1..0..conv1.Sshift: frozen}
    stages/1/blocks/0/branch/1: {layer1..0..conv2.Skernel: backbone, layer1..0..conv2.Sscale: frozen, layer1..0..conv2.Sshift: frozen}
    stages/2/blocks/0/branch/0: {layer2..0..conv1.Skernel: backbone, layer2..0..conv1.Sscale: frozen, layer2..0..conv1.Sshift: frozen}
    stages/2/blocks/0/branch/1: {layer2..0..conv2.Skernel: backbone, layer2..0..conv2.Sscale: frozen, layer2..0..conv2.Sshift: frozen}
    stages/2/blocks/0/projection: {layer2..0..downsample..0.Skernel: backbone, layer2..0..downsample..0.Sscale: frozen, layer2..0..downsample..0.Sshift: frozen}
    stages/3/blocks/0/branch/0: {layer3..0..conv1.Skernel: backbone, layer3..0..conv1.Sscale: frozen, layer3..0..conv1.Sshift: frozen}
    stages/3/blocks/0/branch/1: {layer3..0..conv2.Skernel: backbone, layer3..0..conv2.Sscale: frozen, layer3..0..conv2.Sshift: frozen}
    stages/3/blocks/0/projection: {layer3..0..downsample..0.Skernel: backbone, layer3..0..downsample..0.Sscale: frozen, layer3..0..downsample..0.Sshift: frozen}
    stages/4/blocks/0/branch/0: {layer4..0..conv1.Skernel: backbone, layer4..0..conv1.Sscale: frozen, layer4..0..conv1.Sshift: frozen}
    stages/4/blocks/0/branch/1: {layer4..0..conv2.Skernel: backbone, layer4..0..conv2.Sscale: frozen, layer4..0..conv2.Sshift: frozen}
    stages/4/blocks/0/projection: {layer4..0..downsample..0.Skernel: backbone, layer4..0..downsample..0.Sscale: frozen, layer4..0..downsample..0.Sshift: frozen}
  decoder: &mask-full-decoder
    layer_with_weights-0: {bias: default, kernel: muon+decay}
    layer_with_weights-1: {bias: default, kernel: muon+decay}
    layer_with_weights-2: {bias: default, kernel: muon+decay}
    layer_with_weights-3: {bias: default, kernel: muon+decay}
    layer_with_weights-4: {bias: default, kernel: muon+decay}
    layer_with_weights-5: {bias: default, kernel: muon+decay}
    layer_with_weights-6: {bias: default, kernel: muon+decay}
  detection_head: &mask-full-detection_head
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _fcs/0: {bias: default, kernel: muon+decay}
    _fcs/1: {bias: default, kernel: muon+decay}
  edge_reader: &mask-full-edge_reader
    along_lines: {bias: default, kernel: muon+decay}
    convs/0: {bias: default, kernel: muon+decay}
    convs/1: {bias: default, kernel: muon+decay}
    convs/2: {bias: default, kernel: muon+decay}
    convs/3: {bias: default, kernel: muon+decay}
    .: {edge_reader.Spositions: default+decay}
    from_region: {bias: default, kernel: muon+decay}
    narrowing: {bias: default, kernel: muon+decay}
    scores: {bias: default, kernel: default+decay}
  mask_head: &mask-full-mask_head
    _convs/0: {bias: default, kernel: muon+decay}
    _convs/1: {bias: default, kernel: muon+decay}
    _convs/2: {bias: default, kernel: muon+decay}
    _deconv: {bias: default, kernel: default+decay}
    _mask_regressor: {bias: default, kernel: default+decay}
  repooled_refiner: &mask-full-repooled_refiner
    context/from_context: {kernel: muon+decay}
    context/from_region: {bias: default, kernel: muon+decay}
    context/later_layers/0: {bias: default, kernel: default+decay}
    context/projection: {kernel: muon+decay}
    hidden/0: {bias: default, kernel: muon+decay}
    hidden/1: {bias: default, kernel: muon+decay}
    surroundings: {bias: default, kernel: default+decay}
  rpn_head: &mask-full-rpn_head
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _convs/0: {bias: default, kernel: muon+decay}
  scene_head: &mask-full-scene_head
    classifier: {bias: default, kernel: default+decay}
  standardised: frozen

fpn-paper:
  backbone: *mask-full-backbone
  decoder: *mask-full-decoder
  detection_head: *mask-full-detection_head
  paper_refiner: &fpn-paper-paper_refiner
    context/from_context: {kernel: default+decay}
    context/from_region: {bias: default, kernel: default+decay}
  proposal_refiner: &fpn-paper-proposal_refiner
    context/from_context: {kernel: default+decay}
    context/from_region: {bias: default, kernel: default+decay}
    context/later_layers/0: {bias: default, kernel: default+decay}
  region_pooling: &fpn-paper-region_pooling
    .: {bias: default, context_kernel: default+decay, region_kernel: default+decay}
  rpn_head: *mask-full-rpn_head
  standardised: frozen

r50-none:
  backbone: *mask-full-backbone
  decoder:
    layer_with_weights-0: {bias: default, kernel: muon+decay}
    layer_with_weights-1: {bias: default, kernel: muon+decay}
    layer_with_weights-2: {bias: default, kernel: muon+decay}
    layer_with_weights-3: {bias: default, kernel: muon+decay}
    layer_with_weights-4: {bias: default, kernel: muon+decay}
    layer_with_weights-5: {bias: default, kernel: muon+decay}
    layer_with_weights-6: {bias: default, kernel: muon+decay}
    layer_with_weights-7: {bias: default, kernel: muon+decay}
    layer_with_weights-8: {bias: default, kernel: muon+decay}
  detection_head:
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _convs/0: {bias: default, kernel: muon+decay}
    _fcs/0: {bias: default, kernel: muon+decay}
    _fcs/1: {bias: default, kernel: muon+decay}
  mask_head: *mask-full-mask_head
  rpn_head: *mask-full-rpn_head
  standardised: frozen

vgg-paper:
  backbone:
    convs/0: {bias: frozen, kernel: frozen}
    convs/10: {bias: backbone, kernel: backbone}
    convs/12: {bias: backbone, kernel: backbone}
    convs/14: {bias: backbone, kernel: backbone}
    convs/17: {bias: backbone, kernel: backbone}
    convs/19: {bias: backbone, kernel: backbone}
    convs/2: {bias: frozen, kernel: frozen}
    convs/21: {bias: backbone, kernel: backbone}
    convs/24: {bias: backbone, kernel: backbone}
    convs/26: {bias: backbone, kernel: backbone}
    convs/28: {bias: backbone, kernel: backbone}
    convs/5: {bias: backbone, kernel: backbone}
    convs/7: {bias: backbone, kernel: backbone}
  detection_head:
    classifier: {bias: default, kernel: default+decay}
    regressor: {bias: default, kernel: default+decay}
    trunk/fc6: {bias: backbone, kernel: backbone}
    trunk/fc7: {bias: backbone, kernel: backbone}
  paper_refiner: *fpn-paper-paper_refiner
  proposal_refiner: *fpn-paper-proposal_refiner
  region_pooling: *fpn-paper-region_pooling
  rpn_head: *mask-full-rpn_head

res5-full:
  backbone:
    stages/0/conv: {conv1.Skernel: frozen, conv1.Sscale: frozen, conv1.Sshift: frozen}
    stages/1/blocks/0/branch/0: {layer1..0..conv1.Skernel: backbone, layer1..0..conv1.Sscale: frozen, layer1..0..conv1.Sshift: frozen}
    stages/1/blocks/0/branch/1: {layer1..0..conv2.Skernel: backbone, layer1..0..conv2.Sscale: frozen, layer1..0..conv2.Sshift: frozen}
    stages/2/blocks/0/branch/0: {layer2..0..conv1.Skernel: backbone, layer2..0..conv1.Sscale: frozen, layer2..0..conv1.Sshift: frozen}
    stages/2/blocks/0/branch/1: {layer2..0..conv2.Skernel: backbone, layer2..0..conv2.Sscale: frozen, layer2..0..conv2.Sshift: frozen}
    stages/2/blocks/0/projection: {layer2..0..downsample..0.Skernel: backbone, layer2..0..downsample..0.Sscale: frozen, layer2..0..downsample..0.Sshift: frozen}
    stages/3/blocks/0/branch/0: {layer3..0..conv1.Skernel: backbone, layer3..0..conv1.Sscale: frozen, layer3..0..conv1.Sshift: frozen}
    stages/3/blocks/0/branch/1: {layer3..0..conv2.Skernel: backbone, layer3..0..conv2.Sscale: frozen, layer3..0..conv2.Sshift: frozen}
    stages/3/blocks/0/projection: {layer3..0..downsample..0.Skernel: backbone, layer3..0..downsample..0.Sscale: frozen, layer3..0..downsample..0.Sshift: frozen}
  detection_head:
    classifier: {bias: default, kernel: default+decay}
    regressor: {bias: default, kernel: default+decay}
    trunk/res5/blocks/0/branch/0: {layer4..0..conv1.Skernel: backbone, layer4..0..conv1.Sscale: frozen, layer4..0..conv1.Sshift: frozen}
    trunk/res5/blocks/0/branch/1: {layer4..0..conv2.Skernel: backbone, layer4..0..conv2.Sscale: frozen, layer4..0..conv2.Sshift: frozen}
    trunk/res5/blocks/0/projection: {layer4..0..downsample..0.Skernel: backbone, layer4..0..downsample..0.Sscale: frozen, layer4..0..downsample..0.Sshift: frozen}
  edge_reader: *mask-full-edge_reader
  repooled_refiner: *mask-full-repooled_refiner
  rpn_head: *mask-full-rpn_head
  scene_head: *mask-full-scene_head

drfcn-paper:
  backbone:
    stages/0/conv: {conv1.Skernel: frozen, conv1.Sscale: frozen, conv1.Sshift: frozen}
    stages/1/blocks/0/branch/0: {layer1..0..conv1.Skernel: backbone, layer1..0..conv1.Sscale: frozen, layer1..0..conv1.Sshift: frozen}
    stages/1/blocks/0/branch/1: {layer1..0..conv2.Skernel: backbone, layer1..0..conv2.Sscale: frozen, layer1..0..conv2.Sshift: frozen}
    stages/2/blocks/0/branch/0: {layer2..0..conv1.Skernel: backbone, layer2..0..conv1.Sscale: frozen, layer2..0..conv1.Sshift: frozen}
    stages/2/blocks/0/branch/1: {layer2..0..conv2.Skernel: backbone, layer2..0..conv2.Sscale: frozen, layer2..0..conv2.Sshift: frozen}
    stages/2/blocks/0/projection: {layer2..0..downsample..0.Skernel: backbone, layer2..0..downsample..0.Sscale: frozen, layer2..0..downsample..0.Sshift: frozen}
    stages/3/blocks/0/branch/0: {layer3..0..conv1.Skernel: backbone, layer3..0..conv1.Sscale: frozen, layer3..0..conv1.Sshift: frozen}
    stages/3/blocks/0/branch/1: {layer3..0..conv2.Skernel: backbone, layer3..0..conv2.Sscale: frozen, layer3..0..conv2.Sshift: frozen}
    stages/3/blocks/0/projection: {layer3..0..downsample..0.Skernel: backbone, layer3..0..downsample..0.Sscale: frozen, layer3..0..downsample..0.Sshift: frozen}
    stages/4/blocks/0/branch/0: {layer4..0..conv1.Skernel: backbone, layer4..0..conv1.Sscale: frozen, layer4..0..conv1.Sshift: frozen}
    stages/4/blocks/0/branch/0/offsets: {bias: backbone, kernel: backbone}
    stages/4/blocks/0/branch/1: {layer4..0..conv2.Skernel: backbone, layer4..0..conv2.Sscale: frozen, layer4..0..conv2.Sshift: frozen}
    stages/4/blocks/0/branch/1/offsets: {bias: backbone, kernel: backbone}
    stages/4/blocks/0/projection: {layer4..0..downsample..0.Skernel: backbone, layer4..0..downsample..0.Sscale: frozen, layer4..0..downsample..0.Sshift: frozen}
  detection_head:
    offsets: {bias: default, kernel: default+decay}
    reduction: {bias: default, kernel: default+decay}
    votes: {bias: default, kernel: default+decay}
  paper_refiner: *fpn-paper-paper_refiner
  proposal_refiner: *fpn-paper-proposal_refiner
  region_pooling: *fpn-paper-region_pooling
  rpn_head: *mask-full-rpn_head

stock-none:
  backbone:
    layer_with_weights-0: {kernel: default+decay}
    layer_with_weights-1: &norm {beta: frozen, gamma: frozen, moving_mean: frozen, moving_variance: frozen}
    layer_with_weights-2/_conv1: {kernel: default+decay}
    layer_with_weights-2/_conv2: {kernel: default+decay}
    layer_with_weights-2/_norm0: *norm
    layer_with_weights-2/_norm1: *norm
    layer_with_weights-2/_norm2: *norm
    layer_with_weights-2/_shortcut: {kernel: default+decay}
    layer_with_weights-3/_conv1: {kernel: default+decay}
    layer_with_weights-3/_conv2: {kernel: default+decay}
    layer_with_weights-3/_norm0: *norm
    layer_with_weights-3/_norm1: *norm
    layer_with_weights-3/_norm2: *norm
    layer_with_weights-3/_shortcut: {kernel: default+decay}
    layer_with_weights-4/_conv1: {kernel: default+decay}
    layer_with_weights-4/_conv2: {kernel: default+decay}
    layer_with_weights-4/_norm0: *norm
    layer_with_weights-4/_norm1: *norm
    layer_with_weights-4/_norm2: *norm
    layer_with_weights-4/_shortcut: {kernel: default+decay}
    layer_with_weights-5/_conv1: {kernel: default+decay}
    layer_with_weights-5/_conv2: {kernel: default+decay}
    layer_with_weights-5/_norm0: *norm
    layer_with_weights-5/_norm1: *norm
    layer_with_weights-5/_norm2: *norm
    layer_with_weights-5/_shortcut: {kernel: default+decay}
  decoder:
    layer_with_weights-0: {bias: default, kernel: muon+decay}
    layer_with_weights-1: {bias: default, kernel: muon+decay}
    layer_with_weights-10: *norm
    layer_with_weights-11: *norm
    layer_with_weights-12: *norm
    layer_with_weights-13: *norm
    layer_with_weights-2: {bias: default, kernel: muon+decay}
    layer_with_weights-3: {bias: default, kernel: muon+decay}
    layer_with_weights-4: {bias: default, kernel: muon+decay}
    layer_with_weights-5: {bias: default, kernel: muon+decay}
    layer_with_weights-6: {bias: default, kernel: muon+decay}
    layer_with_weights-7: {bias: default, kernel: muon+decay}
    layer_with_weights-8: {bias: default, kernel: muon+decay}
    layer_with_weights-9: *norm
  detection_head:
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _conv_norms/0: *norm
    _convs/0: {bias: default, kernel: muon+decay}
    _fc_norms/0: *norm
    _fc_norms/1: *norm
    _fcs/0: {bias: default, kernel: muon+decay}
    _fcs/1: {bias: default, kernel: muon+decay}
  mask_head:
    _conv_norms/0: *norm
    _conv_norms/1: *norm
    _conv_norms/2: *norm
    _convs/0: {bias: default, kernel: muon+decay}
    _convs/1: {bias: default, kernel: muon+decay}
    _convs/2: {bias: default, kernel: muon+decay}
    _deconv: {bias: default, kernel: default+decay}
    _deconv_bn: *norm
    _mask_regressor: {bias: default, kernel: default+decay}
  rpn_head:
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _convs/0: {bias: default, kernel: muon+decay}
    _norms/0/0: *norm
    _norms/1/0: *norm
    _norms/2/0: *norm
    _norms/3/0: *norm
    _norms/4/0: *norm

separable-none:
  backbone: *mask-full-backbone
  decoder:
    layer_with_weights-0: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-1: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-2: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-3: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-4: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-5: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-6: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-7: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    layer_with_weights-8: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
  detection_head:
    _box_regressor: {bias: default, kernel: default+decay}
    _classifier: {bias: default, kernel: default+decay}
    _convs/0: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _fcs/0: {bias: default, kernel: muon+decay}
    _fcs/1: {bias: default, kernel: muon+decay}
  mask_head:
    _convs/0: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _convs/1: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _convs/2: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _deconv: {bias: default, kernel: default+decay}
    _mask_regressor: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
  rpn_head:
    _box_regressor: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _classifier: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
    _convs/0: {bias: default, depthwise_kernel: default+decay, pointwise_kernel: default+decay}
  standardised: frozen
