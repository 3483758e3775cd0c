# @package _global_
stage: classifier
